"""NUTS in coordinates whitened by the variational fit, within a Gibbs sweep where there are memberships."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from numpyro import handlers
from numpyro.infer.hmc import hmc
from numpyro.infer.util import constrain_fn, log_density, potential_energy

from probgraph.errors import InputError
from probgraph.inference.correction import correct
from probgraph.inference.gibbs import edge_score, joint_score, sweep
from probgraph.inference.joint import Joint
from probgraph.inference.traces import Program
from probgraph.models.per_pattern import PerPattern
from probgraph.models.twins.osbm import TwinEdges

_DISPERSION = 2.0
_SCRAMBLED_SHARE = 0.1
_STEPS_PER_CALL = 10


class Chains(NamedTuple):
    values: dict[str, np.ndarray]
    """Each site's draws, (chain, draw, ...)."""
    statistics: dict[str, np.ndarray]


def run_chains(
    joint: Joint,
    twin: Program,
    *,
    draws: int,
    chains: int,
    warmup: int,
    seed: int,
    advance: Callable[[], None],
) -> Chains:
    """Run the chains in turn, in double precision, under one compilation. The caller seeds torch."""
    with jax.enable_x64():
        check_twin(joint, twin)
        start, step = _kernel(joint, twin, warmup)
        steps = jax.jit(lambda carry: jax.lax.scan(step, carry, length=_STEPS_PER_CALL))
        results = []
        for key in jax.random.split(jax.random.PRNGKey(seed), chains):
            carry, parts = start(key, _scrambled_memberships(joint)), []
            for done in range(0, warmup + draws, _STEPS_PER_CALL):
                carry, part = steps(carry)
                kept = slice(max(warmup - done, 0), warmup + draws - done)
                parts.append(jax.tree.map(lambda array, kept=kept: np.asarray(array)[kept], part))
                for _ in range(min(_STEPS_PER_CALL, warmup + draws - done)):
                    advance()
            results.append(jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts))
        return Chains(*jax.tree.map(lambda *arrays: np.stack(arrays), *results))


def check_twin(joint: Joint, twin: Program) -> None:
    """Refuse a twin whose log joint is not the Pyro model's: its chains would describe another model."""
    advice = "Pass twin=, a NumPyro model with the same sites and density as the Pyro model."
    with handlers.seed(rng_seed=0):
        for _ in range(2):
            drawn = joint.draw_from_guide()
            values = {name: jnp.asarray(value.cpu().numpy()) for name, value in drawn.items()}
            found, trace = log_density(twin, (joint.data,), {}, values)
            latent = {name for name, s in trace.items() if s["type"] == "sample" and not s["is_observed"]}
            if differing := latent ^ set(values):
                raise InputError(
                    f"Site {min(differing)!r} is in only one of the model and its twin. {advice}"
                )
            expected = joint.log_joint(drawn).item()
            # Constants written in single precision differ in their seventh digit.
            if not abs(float(found) - expected) <= 1e-3 + 1e-7 * abs(expected):
                raise InputError(
                    f"The twin's log joint is {float(found):.3f} where the model's is {expected:.3f}. {advice}"
                )


def _kernel(joint: Joint, twin: Program, warmup: int) -> tuple[Callable, Callable]:
    arguments = (joint.data,)
    place = _corrected_coordinates(joint) if joint.discrete else _guide_coordinates(joint)

    def potential(given: dict[str, jax.Array]) -> Callable[[jax.Array], jax.Array]:
        return lambda white: potential_energy(handlers.condition(twin, given), arguments, {}, place(white))

    def values_at(white: jax.Array, given: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return constrain_fn(handlers.condition(twin, given), arguments, {}, place(white))

    init_kernel, sample_kernel = hmc(potential_fn_gen=potential, algo="NUTS")

    @jax.jit
    def start(key: jax.Array, given: dict[str, jax.Array]) -> tuple:
        start_key, nuts_key, gibbs_key = jax.random.split(key, 3)
        white = _DISPERSION * jax.random.normal(start_key, (joint.size,))
        # Given the memberships, the corrected Gaussian already is the right metric.
        state = init_kernel(
            white, warmup, step_size=0.3, adapt_mass_matrix=not given, model_args=(given,), rng_key=nuts_key
        )
        return state, given, gibbs_key

    def step(carry: tuple, _: None) -> tuple[tuple, tuple]:
        state, given, key = carry
        if given:
            key, sweep_key = jax.random.split(key)
            score = _score(joint, twin, values_at(state.z, given) | given)
            given = {"memberships": sweep(sweep_key, given["memberships"], score)}
            energy, gradient = jax.value_and_grad(potential(given))(state.z)
            state = state._replace(potential_energy=energy, z_grad=gradient)
        state = sample_kernel(state, model_args=(given,))
        values = values_at(state.z, given) | {name: bits.astype(jnp.int8) for name, bits in given.items()}
        statistics = {
            "diverging": state.diverging,
            "energy": state.energy,
            "lp": -state.potential_energy,
            "n_steps": state.num_steps,
            "acceptance_rate": state.accept_prob,
            "step_size": state.adapt_state.step_size,
        }
        return (state, given, key), (values, statistics)

    return start, step


def _score(joint: Joint, twin: Program, values: dict[str, jax.Array]) -> Any:
    trace = handlers.trace(handlers.substitute(twin, values)).get_trace(joint.data)
    edges, prior = trace.get("edges", {}).get("fn"), trace["memberships"]["fn"]
    while hasattr(prior, "base_dist"):
        prior = prior.base_dist
    # The ELBO lets nothing else depend on the memberships.
    has_children = any(isinstance(site["fn"], PerPattern) for site in joint.sites.values())
    if isinstance(edges, TwinEdges) and trace["edges"]["scale"] is None and not has_children:
        prior_logits = jnp.broadcast_to(prior.logits, values["memberships"].shape)
        return edge_score(edges, trace["edges"]["value"], prior_logits)
    return joint_score(lambda bits: log_density(twin, (joint.data,), {}, values | {"memberships": bits})[0])


def _corrected_coordinates(joint: Joint) -> Callable[[jax.Array], dict[str, jax.Array]]:
    gaussian = correct(joint)
    mean, root = gaussian.mean.cpu().numpy(), gaussian.root.cpu().numpy()
    return lambda white: joint.split(mean + root @ white)


def _guide_coordinates(joint: Joint) -> Callable[[jax.Array], dict[str, jax.Array]]:
    """Scale each site by the guide's spread, and GTM's weights by the covariance that their columns share."""
    points = torch.stack([joint.unconstrain(joint.draw_from_guide()) for _ in range(100)]).cpu().numpy()
    means, scales = joint.split(points.mean(0)), joint.split(points.std(0))
    root = getattr(joint.guide_sites["weights"]["fn"], "root", None)

    def place(white: jax.Array) -> dict[str, jax.Array]:
        parts = joint.split(white)
        steps = {name: scales[name] * part for name, part in parts.items()}
        if root is not None:
            steps["weights"] = root.cpu().numpy() @ parts["weights"]
        return {name: means[name] + step for name, step in steps.items()}

    return place


def _scrambled_memberships(joint: Joint) -> dict[str, jax.Array]:
    """A draw from the guide, in which a tenth of the nodes have another node's pattern."""
    scrambled = {}
    for name, bits in joint.draw_memberships().items():
        bits = bits.cpu()
        moved = torch.rand(len(bits), 1) < _SCRAMBLED_SHARE
        scrambled[name] = jnp.asarray(torch.where(moved, bits[torch.randperm(len(bits))], bits).numpy())
    return scrambled
