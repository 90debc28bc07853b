"""The timeline of what PEs and their workers (CPU threads or CTAs) do."""

from tilewire._timeline.recording import Timeline, merge, name_run, record_if_asked, timeline

__all__ = ["Timeline", "merge", "name_run", "record_if_asked", "timeline"]

record_if_asked()
