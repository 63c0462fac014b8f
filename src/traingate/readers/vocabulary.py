"""What the name beside a number means. Console logs and metric files share these words."""

import re
from functools import lru_cache
from typing import NamedTuple

# Numbers that place a row rather than measure it. A `place` counts batches or samples, perhaps only within an epoch.
STEP, EPOCH, PLACE, TOTAL, RANK = "step", "epoch", "place", "total", "rank"
COUNTERS = frozenset({STEP, EPOCH, PLACE, TOTAL, RANK})
EVALUATION = "evaluation"  # an evaluation's value other than its loss: a sign of life, and no series
NAN_COUNT = "nan count"  # Megatron leaves a NaN out of its mean loss, and counts it instead

# Of several names for one metric, the one with the most points times weight is taken.
EXPLICIT, PLAIN, MEAN, PART, NEVER = 1.5, 1.0, 0.5, 0.05, 0.0


class Meaning(NamedTuple):
    metric: str
    label: str  # tells this name from the metric's other names
    weight: float = PLAIN
    scale: float | None = None  # to seconds, where the name gives the unit
    vague: bool = False  # a bare `time` or `/s`: believed only beside a step's loss, and not if it only grows


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


EVAL_WORDS = _words("eval evals evaluation evaluate evaluating val valid validation validate validating test testing")
_EVAL_IN_NAME = EVAL_WORDS | _words("dev holdout heldout vloss")
TRAIN_WORDS = _words("train training trn tr")
# Settings, records and statistics that are named after a metric but aren't it.
_NOT_THE_CURRENT = _words(
    "best lowest highest min minimum max maximum target threshold expected reference baseline previous prev packet"
)
_NOT_A_MEASURE = _NOT_THE_CURRENT | _words(
    "weight weights coef coeff coefficient factor lambda alpha beta fn func function type every interval window "
    "clip clipping warmup decay patience delta diff std var variance vs ppl perplexity count skipped data "
    "tolerance limit ratio remaining eta save saving checkpoint accumulation logging"
)
_SUMMARY = _words("final initial overall")
_MEANS = _words("avg average averaged mean running smooth smoothed ema moving median epoch cumulative")
_WHOLE = _words(
    "total step batch iter iteration reduced current cur curr global learning item metrics metric the minibatch "
    "mini for one per losses loss scalars info debug warning root main and with stats charts last"
)
_MAIN_PARTS = ({"lm"}, {"ce"}, {"cross", "entropy"}, {"nll"}, {"mse"}, {"mlm"})
_STEP_WORDS = _words("step iter iteration it itr batch update")
_TIME_WORDS = _words("time timing duration latency cost")
_NOT_STEP_TIME = _words(
    "trace load loading loader dataloader reader forward backward fwd bwd optimizer optim compile total wall epoch "
    "comm generation gen"
)
_ITEMS = _words(
    "tokens token tok toks samples sample examples example images image imgs img im seq seqs sequences sentences "
    "words items frames steps step it its iter iters iterations batches updates"
)
SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "microseconds"), 1e-6),
}
_SPELLINGS = {
    "gnorm": "grad norm",
    "gradnorm": "grad norm",
    "gradient": "grad",
    "gradients": "grad",
    "grads": "grad",
    "learningrate": "learning rate",
    "steptime": "step time",
    "globalstep": "global step",
    "trainloss": "train loss",
    "valloss": "val loss",
    "testloss": "test loss",
    "vloss": "val loss",
    "scaler": "scale",
    "scaling": "scale",
    "tput": "throughput",
}
_RATES = _words("throughput tps wps ips sps fps")
# The last words of a counter's name. Of two on a line, the one with more weight is the step.
_COUNTER_NAMES = {
    ("global", "step"): (STEP, 4),
    ("global", "steps"): (STEP, 4),
    ("num", "updates"): (STEP, 4),
    ("step", "num"): (STEP, 3),
    ("step", "i"): (STEP, 3),
    ("step", "idx"): (STEP, 3),
    ("step",): (STEP, 3),
    ("iteration",): (STEP, 2),
    ("iter",): (STEP, 2),
    ("iter", "num"): (STEP, 2),
    ("itr",): (STEP, 2),
    ("it",): (STEP, 1),
    ("update",): (STEP, 1),
    ("updates",): (STEP, 1),
    ("steps",): (STEP, 1),
    ("iters",): (STEP, 1),
    ("iterations",): (STEP, 1),
    ("batch",): (PLACE, 2),
    ("batch", "idx"): (PLACE, 2),
    ("epoch",): (EPOCH, 1),
    ("ep",): (EPOCH, 1),
    ("rank",): (RANK, 1),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# `mseloss`, or the start of a line that was glued to another's end.
_GLUED = re.compile(r"(?<=..)(loss|(?<!micro)(?<!time)(?<!sub)step)$")
_SOURCE_FILE = re.compile(r"\.(?:py|cc|cpp|cu|h)$")  # a logger's `loss.py:25`
_PER_SECOND = re.compile(r"(?i)/s(?:ec|econd)?(?![a-z])")
_NAMES_A_LOSS = re.compile(r"(?<![A-Za-z])(?i:xent|nll)$|^l_(?:pix|total|percep|[gd]_[a-z]{3,8})$")  # l_: BasicSR
_JOINED_LOSS = re.compile(r"(?i)loss[_/.-]")


def words_of(name: str) -> list[str]:
    """`train/CrossEntropyLoss` is train, cross, entropy, loss."""
    words = map(str.lower, _WORD.findall(_PER_SECOND.sub(" per s", name)))
    return [part for word in words for part in (_SPELLINGS.get(word) or _GLUED.sub(r" \1", word)).split()]


@lru_cache(maxsize=4096)
def meaning_of(name: str) -> Meaning | None:
    words = words_of(name[-200:])
    if not words or _SOURCE_FILE.search(name):
        return None
    if words[-1] == "cost" and (TRAIN_WORDS | _MEANS).issuperset(words[:-1]):
        return Meaning("loss", "cost", PART)
    if words == NAN_COUNT.split():
        return Meaning(NAN_COUNT, NAN_COUNT, NEVER)
    if words[-4:] == ["global", "step", "max", "steps"]:  # ms-swift's `10/60`
        words = words[:-2]
    if "loss" not in words and (_NAMES_A_LOSS.search(name) or words[-2:] == ["cross", "entropy"]):
        meaning = _loss([*words, "loss"], joined=False)
        return meaning and meaning._replace(weight=min(meaning.weight, PART))
    if "loss" in words and not _TIME_WORDS.intersection(words[-2:]):
        return _loss(words, joined=bool(_JOINED_LOSS.search(name)))
    if words[-2:-1] == ["time"] and words[-1] in _STEP_WORDS and "/" in name:
        return Meaning("step_time", "time", MEAN, vague=True)  # Composer counts batches under this name
    if counter := _counter(words):
        return counter
    if _EVAL_IN_NAME.intersection(words):
        scores = {"acc", "accuracy", "ppl", "perplexity", "bleu", "auc", "f", "bpb", "error", "score", "reward", "wer"}
        return Meaning(EVALUATION, EVALUATION) if scores.intersection(words) else None
    if _NOT_A_MEASURE.intersection(words[-4:]):
        return None
    return _step_time(words) or _throughput(words) or _optimiser(words)


def is_evaluation(name: str) -> bool:
    return bool(_EVAL_IN_NAME.intersection(words_of(name)))


def _loss(words: list[str], *, joined: bool) -> Meaning | None:
    at = len(words) - 1 - words[::-1].index("loss")
    before, after = words[max(0, at - 4) : at], words[at + 1 :]
    if after == ["scale"]:
        return None if {"min", "initial", "init"}.intersection(before) else Meaning("loss_scale", "loss scale")
    after = [word for word in after if word != "value"]  # unlike `value_loss`, which is a part
    known = _WHOLE | _MEANS | TRAIN_WORDS | _EVAL_IN_NAME
    is_prose = not joined and not known.issuperset(after)  # as in "loss improved from inf"
    if is_prose or "scale" in after or _is_setting(before, after):
        return None
    others = set(before + after)
    label = " ".join(word for word in [*before[-2:], "loss", *after] if word not in _WHOLE or word in _KEPT_IN_LABEL)
    weight = _loss_weight(others, others - known - _SUMMARY)
    return Meaning("eval_loss" if _EVAL_IN_NAME.intersection(words) else "loss", label, weight)


_KEPT_IN_LABEL = _words("loss total step batch")


def _is_setting(before: list[str], after: list[str]) -> bool:
    # Only a name's own neighbours count: "best so far with loss nan" still shows a loss.
    neighbours = [word for word in before if word not in _EVAL_IN_NAME | TRAIN_WORDS | _MEANS][-1:]
    return bool(_NOT_THE_CURRENT.intersection(neighbours) or _NOT_A_MEASURE.intersection(after))


def _loss_weight(qualifiers: set[str], unknown: set[str]) -> float:
    if qualifiers & _SUMMARY:
        return NEVER
    if unknown and unknown not in _MAIN_PARTS:
        return PART * (EXPLICIT if qualifiers & TRAIN_WORDS else PLAIN)
    weight = MEAN if qualifiers & _MEANS else PLAIN
    if unknown:
        return weight * 0.9
    return weight * (EXPLICIT if qualifiers & TRAIN_WORDS else PLAIN) * (1.1 if "total" in qualifiers else 1)


def _counter(words: list[str]) -> Meaning | None:
    for length in (2, 1):
        if found := _COUNTER_NAMES.get(tuple(words[-length:])):
            before = words[-length - 1] if len(words) > length else ""
            if before in _NOT_A_MEASURE or before in {"per", "total", "num", "nan", "micro", "of"} or before in SECONDS:
                return None
            return Meaning(found[0], " ".join(words[-length:]), found[1])
    return None


def _step_time(words: list[str]) -> Meaning | None:
    if words[-1] in SECONDS and words[-2:-1] == ["per"]:
        return None
    scale = next((SECONDS[word] for word in reversed(words) if word in SECONDS), None)
    core = [word for word in words if word not in SECONDS and word not in {"in", "per", "elapsed"}][-3:]
    if _NOT_STEP_TIME.intersection(core):
        return None
    last = set(core[-2:])
    is_timed_step = last & _STEP_WORDS and (last & _TIME_WORDS or (scale and core[-1] in _STEP_WORDS))
    if is_timed_step or (scale and core == ["end", "to", "end"]):
        return Meaning("step_time", " ".join(core[-2:]), MEAN if _MEANS.intersection(core) else PLAIN, scale)
    if core in (["time"], ["dt"], ["duration"], []) and "elapsed" not in words and (core or scale):
        return Meaning("step_time", "time", MEAN, scale, vague=True)
    return None


def _throughput(words: list[str]) -> Meaning | None:
    if {"tflop", "tflops", "flop", "flops"}.intersection(words):
        return None
    per_second = any(
        item in _ITEMS and per == "per" and SECONDS.get(unit) == 1
        for item, per, unit in zip(words, words[1:], words[2:], strict=False)
    )
    if per_second or _RATES.intersection(words[-3:] if "throughput" in words else words[-1:]):
        weight = MEAN if _MEANS.intersection(words) else PLAIN
        return Meaning("throughput", " ".join(words[-4:]), weight * (0.99 if {"batches", "bps"} & set(words) else 1))
    return None


def _optimiser(words: list[str]) -> Meaning | None:
    last = words[-3:]
    if "norm" in last and "grad" in last:
        return Meaning("grad_norm", " ".join(last), PLAIN if words[-1] == "norm" else MEAN)
    if words[-1] == "norm" and set(words) <= {"norm", "total", "global"}:
        return Meaning("grad_norm", "norm", MEAN)
    if words[-1] == "lr" or words[-2:] == ["learning", "rate"]:
        is_setting = bool({"base", "initial", "peak"}.intersection(last))
        return Meaning("lr", "base lr", PART) if is_setting else Meaning("lr", "lr")
    if words[-2:-1] == ["lr"] and words[-1] in {"adam", "sgd", "pg", "group"}:
        return Meaning("lr", " ".join(last[-2:]), MEAN)
    return None
