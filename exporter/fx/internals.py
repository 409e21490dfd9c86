"""torch's private and experimental names. ruff bans them elsewhere, so an upgrade starts here."""

import torch.utils._pytree as pytree
from torch import _check as assume
from torch import _grouped_mm as grouped_mm
from torch._C import DisableTorchFunction, DisableTorchFunctionSubclass, TensorBase
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._refs import istft
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export.dynamic_shapes import _DimHint as DimHint
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.nn.utils.stateless import _reparametrize_module as reparametrized
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
