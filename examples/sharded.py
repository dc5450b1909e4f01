"""FSDP2 with 8-bit state and global clipping. Run it again to resume, on any number of ranks.

torchrun --nproc-per-node 2 examples/sharded.py out/sharded
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from adamite.torch import AdamW

folder = Path(sys.argv[1])
device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group()
mesh = init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
for module in (model[0], model[2], model):
    fully_shard(module, mesh=mesh)
opt = AdamW(model.parameters(), lr=1e-3, state_bits=8, max_grad_norm=1.0)


def checkpoint(step):
    weights, state = get_state_dict(model, opt)
    return {"model": weights, "opt": state, "step": step}


first = 0
if (folder / ".metadata").exists():
    dcp.load(saved := checkpoint(0), checkpoint_id=folder)
    set_state_dict(model, opt, model_state_dict=saved["model"], optim_state_dict=saved["opt"])
    first = saved["step"]

for step in range(first + 1, first + 51):
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    x = torch.randn(64, 256, device=device)
    loss = (model(x) - x).square().mean()
    loss.backward()
    opt.step()
    opt.zero_grad()
    if step % 10 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}, gradient norm {opt.grad_norm:.3f}")

dcp.save(checkpoint(step), checkpoint_id=folder)
dist.destroy_process_group()
time.sleep(1)  # gloo aborts if Python exits while its threads are still freeing tensors
