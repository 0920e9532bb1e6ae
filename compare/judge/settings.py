"""The settings in which runs differ, and which of those a sweep would vary."""

import re

from fusezoo.compare.readers.runs import Run

# These say what is reported and kept.
_BOOKKEEPING = re.compile(
    r"(.*\.)?(report_to|disable_tqdm|(log|logging|save|eval)_.*|.*_version|val_check_interval)"
)
# These choose how the same training is carried out, or another draw of it.
_NO_HYPER_PARAMETER = re.compile(
    r"layers|(torch_)?compile|fused|.*seed|.*(_target_|precision|devices|strategy)|bf16|fp16"
    r"|(gradient|activation)_checkpointing|.*num_workers|model\.(use_cache|architectures)"
)


def config_differences(runs: list[Run]) -> dict[str, list[str | None]]:
    """Each key on which the runs differ, with every run's value."""
    keys = dict.fromkeys(key for run in runs for key in run.config)
    return {
        key: [run.config.get(key) for run in runs]
        for key in keys
        if len({run.config.get(key) for run in runs if run.config}) > 1
    }


def telling_differences(runs: list[Run]) -> dict[str, list[str | None]]:
    differences = config_differences(runs)
    return {key: values for key, values in differences.items() if not _BOOKKEEPING.fullmatch(key)}


def swept_keys(runs: list[Run]) -> list[str]:
    return [
        key
        for key, values in telling_differences(runs).items()
        if None not in values and not _NO_HYPER_PARAMETER.fullmatch(key)
    ]
