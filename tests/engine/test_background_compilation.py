import pytest
from numba.core import config

import gradcast
from gradcast.engine.cpu.background_compilation import compile_scoring_in_background
from gradcast.engine.cpu.training_loop import score_rows
from gradcast.native import compilation
from gradcast.native.threads import get_core_count


@pytest.mark.skipif(get_core_count() == 1, reason="it needs a second core")
def test_other_process_compiles_the_signature_that_a_trained_model_uses(tmp_path, monkeypatch):
    log = gradcast.simulate(periods=2, rows=50)
    gradcast.Learner(time="time", label="label", policy="lookahead", dim=6, lr=0.1).update(log).predict(log)
    entry_point = compilation._entry_points[score_rows, 8]
    (signature,) = (types for types, result in score_rows.overloads.items() if result.entry_point is entry_point)
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    original_cache = score_rows._cache
    with compile_scoring_in_background(6, None):
        assert score_rows._cache.load_overload(signature, score_rows.targetctx)
    with compile_scoring_in_background(6, None):
        assert score_rows._cache is original_cache
