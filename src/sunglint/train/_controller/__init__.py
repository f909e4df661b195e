"""The life of a run: a pure state machine, and the shell that carries out its commands."""
