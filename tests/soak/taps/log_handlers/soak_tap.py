"""Journals events and child processes from inside each daemon.

A listener on the event bus would miss events around a restart of the master. This module is a log
handler only because Salt loads those before it forks. It changes no behaviour.
"""

import functools
import json
import re

import salt.utils.event
import salt.utils.process

from tests.soak import journal


def setup_handlers():
    # Each child inherits the wrappers and then loads this module again, so wrap only once.
    if not hasattr(salt.utils.event, "has_soak_tap"):
        salt.utils.event.has_soak_tap = True
        write = functools.partial(journal.write, __opts__["soak_journal"])
        _tap_events(write, __opts__["__role"], __opts__["id"])
        _tap_processes(write)
    return False


def _tap_events(write, role, own_id):
    stock = salt.utils.event.SaltEvent.fire_event

    def on_minion(self, data, tag, *args, **kwargs):
        if tag == "__beacons_return":
            write(
                "batch",
                minion=own_id,
                changes=[_change(event["data"]) for event in data["beacons"]],
            )
        return stock(self, data, tag, *args, **kwargs)

    def on_master(self, data, tag, *args, **kwargs):
        is_fired = stock(self, data, tag, *args, **kwargs)
        if is_fired and tag.startswith("salt/beacon/"):
            write("event", minion=data["id"], change=_change(data))
        elif is_fired and re.match(r"salt/job/\d+/ret/", tag):
            text = json.dumps(data.get("return"), default=repr)
            write(
                "job",
                minion=data["id"],
                function=data["fun"],
                failure=text[:500] if data.get("retcode") else None,
                versions=journal.versions_in(text),
            )
        return is_fired

    salt.utils.event.SaltEvent.fire_event = on_master if role == "master" else on_minion


def _change(event):
    return f"{event['change']} {event['path']}"


def _tap_processes(write):
    stock = salt.utils.process.ProcessManager.add_process

    def add_process(self, tgt, *args, **kwargs):
        process = stock(self, tgt, *args, **kwargs)
        write(
            "process",
            pid=process.pid,
            start_time=journal.start_time(process.pid),
            target=tgt.__qualname__,
        )
        return process

    salt.utils.process.ProcessManager.add_process = add_process
