"""A minion's beacons are refreshed while files change. What leaks, and what is lost?"""

from tests.support.beacons import Reported, inotify_descriptors
from tests.support.daemons import Master, Minion
from tests.support.events import ORDERED

REFRESHES = 5

HANDLES = f"inotify handles after {REFRESHES} refreshes"
LOST = f"File events lost, of {REFRESHES}"


def play(folder, hotpath, progress):
    progress("Starting a master")
    with Master(folder / "master", hotpath=hotpath, **ORDERED) as master:
        return play_under(master, folder, hotpath, progress)


def play_under(master, folder, hotpath, progress):
    """Run the scenario with a `master` that is already up."""
    watched = folder / "watched"
    watched.mkdir()
    minion = Minion(folder / f"refreshed-{hotpath}", master, hotpath=hotpath)
    master.set_pillar(
        minion, {"beacons": {"inotify": [{"files": {str(watched): {"mask": ["create"]}}}]}}
    )

    progress("Starting a minion with an inotify beacon in its pillar")
    with minion, Reported(master, minion, watched) as reported:
        reported.flush()
        progress(f"Refreshing its beacons {REFRESHES} times, and making a file each time")
        with minion.bus() as bus:
            for number in range(REFRESHES):
                bus.fire_event({}, "beacons_refresh")
                (watched / str(number)).touch()
                # Let a beacon tick pass, as one would between two highstates.
                reported.flush()
        handles = len(inotify_descriptors(minion.loop_pid))
        return {HANDLES: handles, LOST: REFRESHES - len(reported.names())}
