"""The systems that Triptych is timed beside, each in an environment and a process of its own."""
