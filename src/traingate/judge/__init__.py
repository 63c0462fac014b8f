"""From evidence to a verdict. Pure: no files, clock or processes."""

from traingate.judge.live import early_stop, share_done
from traingate.judge.needs import job_env, wanted
from traingate.judge.verdict import judge

__all__ = ["early_stop", "job_env", "judge", "share_done", "wanted"]
