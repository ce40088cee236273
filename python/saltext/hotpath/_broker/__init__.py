"""Adapts Salt's request server to the native request broker.

`queue` runs the broker in the ``MWorkerQueue`` process. `worker` connects each ``MWorker`` to it.
`report`, `slow_requests` and `cause` tell the operator what the workers are doing.
"""
