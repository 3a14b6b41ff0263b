task_acks_late = True
task_acks_on_failure_or_timeout = False
broker_transport_options = {"confirm_publish": True}
