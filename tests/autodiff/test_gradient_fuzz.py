"""A short run of the gradient fuzzer. The interpreter's checker watches the backward kernels."""

from gradient_fuzzer import check_seed

import fourfold as ff


def test_random_kernels_agree_with_autograd(tmp_path, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    with ff.device("interpreter"):
        outcomes = [check_seed(seed, tmp_path) for seed in range(40)]
    assert outcomes.count("agreed") >= 32
