"""AdamW over many tensors in one call."""

from fusezoo.ops._multi_tensor.batch import Rule
from fusezoo.ops._multi_tensor.kernels import define_update
from fusezoo.ops.reference.merged_adamw import adamw_step

_kernel = define_update("try_merged_adamw_", "float beta1, float beta2, float eps")
ADAMW = Rule(_kernel, adamw_step, ("exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs"), counts_steps=True)
