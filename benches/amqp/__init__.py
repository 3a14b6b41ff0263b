"""The AMQP rows."""
