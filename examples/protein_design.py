"""Design proteins around a fixed motif with ESM-2, and rank them by their likelihood bound.

Run `python examples/protein_design.py`. It needs the `hf` extra, and downloads a model of 8M parameters.
"""

import torch

import mdm_kernels as mk

MODEL = "facebook/esm2_t6_8M_UR50D"
TEMPLATE = "M[MASK*7]GPSGSGKST[MASK*15]"  # A P-loop, which binds ATP's phosphates.
RESIDUES = "ADEFGHIKLMNPQRSTVWY"  # The standard ones but cysteine.
STRAND = slice(4, 8)  # A buried strand leads into the loop,
HYDROPHOBIC = "AFILMV"  # so these alone may stand there.


def main(count: int = 8, draws: int = 64) -> None:
    model = mk.models.load(MODEL)
    template = model.infill(TEMPLATE)

    allowed = torch.zeros(len(template), model.vocab_size, dtype=torch.bool)
    allowed[:, model.encode(RESIDUES)] = True
    allowed[STRAND] = False
    allowed[STRAND, model.encode(HYDROPHOBIC)] = True
    designs = model.generate(template.repeat(count, 1), allowed=allowed[None], seed=0).tokens

    # The motif is scored too, since a good design makes it likely. One seed for all gives each the same masks.
    bound = model.elbo(designs, draws=draws, seed=torch.zeros(count, dtype=torch.int64))
    for index in bound.value.argsort(descending=True):
        print(f"{model.decode(designs[index])}  {bound.value[index]:.1f} +- {1.96 * bound.stderr[index]:.1f} nats")


if __name__ == "__main__":
    main()
