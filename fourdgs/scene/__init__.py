"""The one scene type: what is trained, drawn and stored."""

from fourdgs.scene.scene import Scene, Setting
from fourdgs.scene.snapshot import Snapshot
from fourdgs.scene.tracks import Tracks

__all__ = ["Scene", "Setting", "Snapshot", "Tracks"]
