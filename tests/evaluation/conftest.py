from tests.evaluation.dataset_fixtures import SHARED_DATA

# The datasets are not redistributable, so collect the quality tests only if `SHARED_DATA` exists.
collect_ignore = [] if SHARED_DATA.is_dir() else ["test_quality.py"]
