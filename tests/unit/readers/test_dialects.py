import pytest

from tests.unit.readers.reading import has_spoilt_loss, points, read, same
from tests.unit.readers.samples import NO_LOSS, NOT_FINITE, SAMPLES


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_gives_its_points(name):
    text, expected = SAMPLES[name]
    evidence = read(text)
    assert {metric: points(evidence, metric) for metric in expected} == {
        metric: same(wanted) for metric, wanted in expected.items()
    }


@pytest.mark.parametrize("spelling", NOT_FINITE)
@pytest.mark.parametrize("line", ["step 2 loss {}", "step=2 loss={} lr=0.1", "{{'step': 2, 'loss': {}}}"])
def test_every_spelling_of_a_loss_that_is_not_finite_is_seen(line, spelling):
    assert has_spoilt_loss(read(f"step 1 loss 2.5\n{line.format(spelling)}\n"))


@pytest.mark.parametrize("line", NO_LOSS)
def test_is_not_taken_for_the_training_loss(line):
    evidence = read(line)
    assert points(evidence) == []
    assert not has_spoilt_loss(evidence)


@pytest.mark.parametrize(
    "line",
    [
        "step 3 loss 2.0 aux_loss nan",
        "step 3 loss 2.0 (nan)",
        "step 2 loss nan",
        "[rank 7] step 2 loss nan",
        "Loss is nan, stopping training",
        "epoch 1 mean loss nan",
        "final loss: inf",
        "step 3 loss inf -> 0.0, skipped",
        "loss: 2.4 -> inf",
        "step 3 losses: [2.0, nan]",
        '{"step": 3, "loss": {"total": NaN}}',
        "step 3 loss cls: nan",
        "step 3 **loss**: `nan`",
        "step 3 loss: nan2025-01-02 03:04:05 INFO saving",
        "{'train_runtime': 4.1, 'train_loss': nan}",
        "\r 50%|###   | 1/2 [00:01<00:01,  1.0it/s, loss=nan]\r 50%|###   | 1/2 [00:01<00:01,  1.0it/s, loss=2.0]",
        "1/4 [======>......] - ETA: 1s - loss: nan",
        "after the test run step 3 train_loss nan",
        "x" * 200_000 + " loss nan",
        "step 3 loss 2.0 " * 400 + "step 4 loss nan",
    ],
    ids=lambda line: line[-40:],
)
def test_nan_is_kept_even_where_another_loss_is_chosen(line):
    assert has_spoilt_loss(read(f"step 1 loss 2.5\nstep 2 loss 2.25\n{line}\nstep 5 loss 2.0\n"))
