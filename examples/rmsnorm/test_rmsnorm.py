import softwarp_harness


def test_rmsnorm_matches_reference_on_edge_cases():
    softwarp_harness.check("rmsnorm.py:rmsnorm", reference="reference.py:rmsnorm", inputs="reference.py:inputs")
