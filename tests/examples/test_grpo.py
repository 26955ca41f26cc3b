import runpy

from tests.models.samples import ROOT

train = runpy.run_path(str(ROOT / "examples" / "grpo.py"))["train"]


def test_the_reward_rises_and_only_by_training():
    trained = train(rounds=7)
    assert trained[-1] > trained[0] + 0.15
    assert max(train(rounds=7, learning_rate=0.0)) < trained[0] + 0.1
