"""The inotify and service beacons, and the state that they keep between Salt's calls.

Salt loads its beacon modules again at each refresh, so those modules (``beacons/`` and
``stock_names/``) hold no state. They call into this ordinary package, which lives as long as the
process. Start reading at `registry`.
"""
