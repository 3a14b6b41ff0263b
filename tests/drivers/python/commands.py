"""Obeys the commands that tests/e2e/drivers/driver.rs describes."""

import sys
import traceback


def obey(**commands):
    for line in sys.stdin:
        name, *argument = line.rstrip("\n").split(" ", 1)
        try:
            commands[name](*argument)
            print("ok", flush=True)
        except Exception as error:
            traceback.print_exc()
            print(getattr(getattr(error, "orig", error), "sqlstate", None) or "error", flush=True)
