"""All sample logs, and single lines that must or must not give a loss."""

# ruff: noqa: E501
# fmt: off

from tests.unit.readers.loops import LOOPS
from tests.unit.readers.trainers import TRAINERS

SAMPLES = TRAINERS | LOOPS

NOT_FINITE = [
    "nan", "NaN", "NAN", "-nan", "+nan", "inf", "-inf", "Inf", "Infinity", "-Infinity", "tensor(nan)", "'nan'", '"NaN"', "[nan]",
    "tensor(nan, device='cuda:0', grad_fn=<MeanBackward0>)", "tensor([nan])", "Array(nan, dtype=float32)", "np.float64(nan)",
    "-nan(ind)", "nan.", "nan,", "nan%", "nan/2.5", "1e999", "\N{INFINITY}",
]

NO_LOSS = [
    '    "z_loss": 0.0001,',
    "box_loss: 7.5",
    "Loss improved: inf -> 2.5",
    "Validation loss decreased (inf --> 0.25).",
    '    loss = float("nan")',
    "eval_loss: 2.5", "val loss 2.5", "Validation Loss: 2.5", "test/loss=2.5", "Loss/val 2.5", "[eval] step 5 loss 2.5",
    "valLoss 2.5", "dev loss 2.5", "Evaluation: loss = 2.5", "eval step 5: loss 2.5", "Validation set: average loss 2.5",
    "loss scale: 65536", "loss_scale=128.0", "loss-scale 1024", "loss_weight: 0.5", "aux_loss_coef=0.01", "best loss: inf",
    "best_val_loss=inf", "min_loss = inf", "Namespace(lr=0.1, loss=1.0)", "  loss ........................ 1.0",
    "Epoch 1: val_loss improved from inf to 0.5, saving model", "loss did not improve from inf", "3% packet loss, time 20ms",
    "Loaded checkpoints/epoch=3-loss=0.25.ckpt", "python train.py --loss 2 --steps 10", "+ echo step 1 loss 2.5",
    "training will stop if the loss is nan", "check_for_nan_in_loss_and_grad ... True", "loss: info follows", "loss nanoGPT",
    "step_avg:nanms", "File \"loss.py\", line 12, in forward", "[INFO] [loss.py:25] ready", "1 | loss | MSELoss | 0",
    "(loss): CrossEntropyLoss(ignore_index=-100)", "print(f'loss {loss:.4f}')", "glossary 2.5", "loss_fn_time 0.5",
    "    loss = 0.0", "  loss: 1.0", "best loss: [inf]", "loss threshold: inf", "val loss, acc: nan", "val losses: [1.0, nan]", "ValueError: unknown loss 'inf'", "train_loss = 0.0", "# aim for loss 3.28", "Namespace(spike_loss=inf)", "assert loss == 0.5", "if loss > 10.0:", "'loss': {'gamma': 2.0}",
]
