import pytest

from tests.support.judging import evidence_of, job_of


@pytest.mark.parametrize(
    ("line", "losses"),
    [
        ("config: lr=0.1 loss=1.0", 0),
        ("Args: steps=100 loss=1.0", 0),
        ("config: small step 3 loss 1.0", 1),
        ("config: small loss nan", 1),
    ],
)
def test_a_line_of_settings_holds_no_loss_but_a_sweeps_line_does(line, losses):
    assert len(evidence_of(f"{line}\n", job_of()).metric("loss")) == losses
