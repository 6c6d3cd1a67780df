"""What a work queue needs for retries, groups, a rate and a pause. Start at `schedule.py`."""
