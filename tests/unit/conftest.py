from hypothesis import settings

# The same examples on every run, so that a failure is a change in the code.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")
