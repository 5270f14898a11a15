"""The commands: each reads the input files of one job, calls the engine and writes the outputs."""
