"""Executors that run the stages of a job in this process or on a Ray cluster."""
