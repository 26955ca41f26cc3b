"""The two halves of a constrained draw: a draw within each class of tokens, and a walk over the automaton."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import sources
from mdm_kernels._core.kernels import Automaton, Classes, ClassStats, Request, Rows, Walk, Walked
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels.backends._reference import philox
from mdm_kernels.backends._reference.draw import live_chunks, row_params


def draw_by_class(rows: Rows, params: SamplingParams, keys: RngKeys, request: Request, classes: Classes) -> Tensor:
    places = sources.places_of(rows, torch.device("cpu"))
    table = torch.full((len(ClassStats._fields), rows.size, classes.size), math.nan, dtype=torch.float64)
    for entries in live_chunks(rows, places):
        own = row_params(params, places[entries])
        x = sources.with_bans(sources.read(rows, entries).double(), params, places[entries])
        is_valid = (x < math.inf).all(1, keepdim=True) & own.in_range
        x = x.where(is_valid, 0)
        u = philox.uniforms(keys, Purpose.INVERSE_CDF, places[entries])[:, None]
        cutoffs = -math.inf if request.cutoffs is None else request.cutoffs[entries, None]
        x = torch.nn.functional.pad(x, (0, 1), value=-math.inf)  # Token -1, which an empty class gives.
        for number, (start, end) in enumerate(itertools.pairwise(classes.starts.tolist())):
            ids = torch.nn.functional.pad(classes.members[start:end].long(), (1, 0), value=-1)
            top, argmax = x[:, ids].max(1, keepdim=True)
            gaps = ((x[:, ids] - top) / own.temperature).where((x[:, ids] >= cutoffs) & (top > -math.inf), -math.inf)
            gaps.scatter_(1, argmax, -math.inf)
            weights = gaps.exp()
            sums = weights.scatter(1, argmax, 1).cumsum(1)
            token = ids[argmax.where(own.greedy, torch.searchsorted(sums, u * sums[:, -1:], right=True))]
            if request.given is not None:
                token = request.given[entries, None]
                token = token.where((token >= 0) & (token < len(classes.members)), -1)
            rest, moment = (part.nansum(1, keepdim=True) for part in (weights, weights * gaps))
            stats = (top, ids[argmax], gaps.amax(1, keepdim=True), rest, moment, token, x.gather(1, token % x.shape[1]))
            table[:, entries, number] = torch.cat(stats, 1).where(is_valid, math.nan).T
    return table


def walk(automaton: Automaton, call: Walk) -> Walked:
    walked = call.blank()
    starts, classes, targets, accepting = (part.numpy() for part in automaton)
    origins = np.repeat(np.arange(len(accepting)), np.diff(starts))
    for sequence, (rows, pinned, end, greedy) in enumerate(zip(*(part.tolist() for part in call[1:5]), strict=True)):
        # Backwards: the log mass of each state, and of each edge.
        masses = np.where(accepting, 0.0, -np.inf)
        scores = {}
        for position in reversed(range(len(rows))):
            if rows[position] >= 0:
                weights = call.weights[rows[position]].numpy()[classes]
            elif pinned[position] >= 0:
                weights = np.where(classes == pinned[position], 0.0, -np.inf)
            else:
                continue
            through = weights + masses[targets]
            masses = np.full(len(accepting), -np.inf)
            (np.maximum if greedy or position >= end else np.logaddexp).at(masses, origins, through)
            if position < end:
                scores[position] = np.exp(through - np.nan_to_num(masses, neginf=0)[origins])
        walked.log_z[sequence] = masses[0]
        if call.uniforms is None or masses[0] == -np.inf:
            continue

        state = 0
        chances = (np.arange(len(accepting)) == 0).astype(float)
        for position, shares in reversed(scores.items()):
            row = rows[position]
            own = shares[starts[state] : starts[state + 1]]
            target = float(call.uniforms[row]) * own.sum() if row >= 0 else 0
            edge = starts[state] + (own.argmax() if greedy else own.cumsum().searchsorted(target, side="right"))
            state = targets[edge]
            if row >= 0:
                walked.path[row] = int(classes[edge])
            if not greedy:
                flows = chances[origins] * shares
                chances = np.bincount(targets, flows, len(accepting))
                if row >= 0:
                    walked.marginals[row] = torch.from_numpy(np.bincount(classes, flows, call.weights.shape[1]))
    return walked
