"""The reference script, under torchrun on two ranks."""

import importlib.resources
import sys

from mlconform.contracts.script import Script

# They meet through new files, since torchrun's own store would listen on every interface.
_TORCHRUN = """
meeting=$(mktemp -d)
export GLOO_SOCKET_IFNAME=lo TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 CUDA_VISIBLE_DEVICES=
exec "$0" -m torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1 --rdzv-backend=c10d \\
    --rdzv-endpoint="$meeting/agent" --rdzv-conf=store_type=file "$@" --init-method="file://$meeting/ranks"
"""
_FILE = importlib.resources.files("mlconform_reference.script") / "train.py"

_COMMAND = ["sh", "-c", _TORCHRUN, sys.executable, str(_FILE), "--out", "{out}"]

# It writes only to {out}, so it may also run on a kernel that cannot see to that.
ReferenceScript = Script(_COMMAND, unconfined=True)
