"""Where a framework's lines need more than the general grammar.

Patterns here see shapes, in which every digit is 0. To add a dialect, add a row and a sample to
tests/unit/readers/trainers.py.
"""

import re
from dataclasses import dataclass, field

from traingate.readers.vocabulary import NAN_COUNT, NEVER, PART, PLAIN

TRUSTED = 100.0  # a trainer's own line beats whatever else the script prints


@dataclass(frozen=True)
class Dialect:
    name: str
    mark: str  # a regex that is found in its lines
    weight: float | None = TRUSTED  # NEVER keeps only losses that aren't finite; None doesn't read the line
    names: dict[str, str] = field(default_factory=dict)  # its own names, in plain words
    counters: str | None = None  # a regex with groups named step, epoch, place or total
    ignore: str | None = None  # a regex for text that is in the way
    style: str = ""  # how rows become points, where not one each: see `redraws`


PLAIN_TEXT = Dialect("", "", PLAIN)
LIGHTNING_1_BAR = Dialect("Lightning 1", r"\bloss=[^,]{1,12}, v_num", PLAIN)
_BARS = (LIGHTNING_1_BAR, Dialect("Lightning", "v_num", PLAIN))

_EPOCH_AND_BATCH = r'(?: - \(|"step": \[)(?P<epoch>0{1,9}), (?P<place>0{1,12})'

DIALECTS = (
    Dialect("closing summary", r"train_runtime|^wandb: |Averaged stats:|\btrain_loss {2,60}= ", NEVER),
    Dialect(
        "settings",
        r"Namespace\(|(?:Config|Arguments|Args)\(|\"PARAMETER\"|- PARAMETER |^\+{1,9} |^[E>] {3}"
        # A sweep may also begin its lines of training so, and a NaN must never be passed over.
        r"|^(?i:(?:config|args|hparams):(?!.*\b(?:step|iter|iteration|epoch|nan|inf)\b))",
        None,
    ),
    Dialect("a comment in printed source", r"^ {0,80}# ", NEVER),
    Dialect("Hugging Face Trainer", r"\{'loss': [^{}]{0,2000}'epoch': "),
    # In `number of nan iterations: 3`, the name starts after `nan`, which is a number.
    Dialect("Megatron", r"iteration {1,12}0{1,12}/ {0,12}0{1,12} \|", names={"iterations": NAN_COUNT}),
    Dialect("MaxText", r"completed step: 0"),
    Dialect("fairseq", r"\| train_inner \||\]\[train_inner\]\["),
    Dialect("nanoGPT's estimates", r"^step 0{1,12}: train loss [^ ]{1,20}[^,]{0,9}, val loss", 2 * PART),
    Dialect(
        "build-nanogpt",
        r"^0{1,12} (?:train|val) [^ ]{1,20}$",
        PLAIN,
        names={"train": "loss", "val": "val loss"},
        counters=r"^(?P<step>0{1,12})",
    ),
    Dialect("a bare step first", r"^ {0,9}0{1,12} \| [Ll]oss", PLAIN, counters=r"(?P<step>0{1,12})"),
    Dialect("llm.c", r"^s:0{1,12} t[re]l:", names={"s": "step", "trl": "loss", "tel": "val loss"}),
    Dialect(
        "MLPerf",
        r":::MLL",
        names={"step": "batch", "samples_count": "batch"},  # its `step` may count samples or tokens
        counters=_EPOCH_AND_BATCH,
        ignore=r'", "value"(?=: [^{])|"epoch_num": [0.]{1,20}',
    ),
    Dialect("DLLogger", r"\bDLLL? [{0]", counters=_EPOCH_AND_BATCH),
    Dialect("Neuron", r"\bLOG .{0,40} - \(0", counters=r" - \((?P<epoch>0{1,9}), (?P<step>0{1,12})\)"),
    Dialect("CLU", r"(?:^|\] |absl:)\[0{1,12}\] [\w/.-]{1,80} ?=", PLAIN, counters=r"\[(?P<step>0{1,12})\] "),
    Dialect("Flax examples", r"Step\.\.\. \(0", PLAIN, counters=r"\((?P<step>0{1,12})(?:/0{1,12})?"),
    Dialect("ESPnet", r"epoch:train:0{1,12}-0", names={"iter_time": "data time", "train_time": "step time"}),
    Dialect("mmengine", r"(?:Iter|Epoch)\(train\) ", ignore=r"\(train\)"),
    Dialect(
        "Keras",
        r"^ {0,12}0{1,12}/(?:0{1,12}|Unknown) (?:\[[=>.]{3}|\xe2\x94\x81|- 0{1,9}s |0{1,9}s 0)"
        r"|^ {0,2}(?:- )?0{1,9}s - ",
        counters=r"^ {0,12}(?P<place>0{1,12})/(?P<total>0{1,12})?",
        style="keras",
    ),
    Dialect("Lightning's rich bar", r"^Epoch 0{1,9}/-?0{1,9} {1,9}\xe2[\x94\x95]", PLAIN, style="bar"),
)

_MARKS = [(re.compile(dialect.mark, re.ASCII).search, dialect) for dialect in DIALECTS]


def dialect_of(shape: str) -> Dialect:
    return next((dialect for search, dialect in _MARKS if search(shape)), PLAIN_TEXT)


def dialect_of_bar(shape: str) -> Dialect:
    return next((dialect for dialect in _BARS if re.search(dialect.mark, shape)), PLAIN_TEXT)
