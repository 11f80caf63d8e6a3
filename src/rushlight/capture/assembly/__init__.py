"""From that state machine to one `ExportedProgram` for each method."""
