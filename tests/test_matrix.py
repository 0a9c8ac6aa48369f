"""The pytest matrix: a test per case. `make matrix` runs it on a config."""


def test_graphed_matches_eager(gradcheck_case):
    gradcheck_case.verify()
