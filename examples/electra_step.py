"""One ELECTRA step on stock `transformers` models, with both losses from `sentiwsp_kernels`."""

import torch
import torch.nn.functional as F
from transformers import ElectraConfig, ElectraForMaskedLM, ElectraForPreTraining

from sentiwsp_kernels import mlm_loss_and_sample, rtd_loss

MASK = 103
device = "cuda" if torch.cuda.is_available() else "cpu"
config = ElectraConfig(num_hidden_layers=2)
generator = ElectraForMaskedLM(config).to(device).eval()  # No dropout, for the comparison below.
discriminator = ElectraForPreTraining(config).to(device).eval()
optimizer = torch.optim.AdamW([*generator.parameters(), *discriminator.parameters()], 2e-4)

original = torch.randint(1000, config.vocab_size, (8, 32), device=device)
real = torch.arange(32, device=device) < torch.randint(16, 33, (8, 1), device=device)
chosen = real & (torch.rand(8, 32, device=device) < 0.15)
masked = original.masked_fill(chosen, MASK)

states = generator.generator_predictions(generator.electra(masked, real)[0][chosen])
words = generator.generator_lm_head
mlm, samples = mlm_loss_and_sample(states, words.weight, words.bias, original[chosen])

corrupted = original.masked_scatter(chosen, samples)
head, replaced = discriminator.discriminator_predictions, corrupted != original
states = F.gelu(head.dense(discriminator.electra(corrupted, real)[0]))
rtd = rtd_loss(
    states, head.dense_prediction.weight, head.dense_prediction.bias, replaced, mask=real
)

stock_mlm = generator(masked, real, labels=original.masked_fill(~chosen, -100)).loss
stock_rtd = discriminator(corrupted, real, labels=replaced).loss
print(f"fused {mlm + 50 * rtd:.4f}\nstock {stock_mlm + 50 * stock_rtd:.4f}")

(mlm + 50 * rtd).backward()
optimizer.step()
