"""Model inference, in-process or on workers through a job queue."""
