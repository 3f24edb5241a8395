"""The memory traffic of decoding, which limits the speed of a single stream."""

from instinct_serve.models.checkpoint import Checkpoint
from instinct_serve.models.weights import expert_layer_bytes, expert_layers

# A dense layer of the usual build, in squares of the hidden size. Beside its experts, a MoE layer holds less.
_DENSE_LAYER = 12


def weights_read(checkpoint: Checkpoint) -> tuple[float, float] | None:
    """The bytes that every step reads, and those of all routed experts. None if the config does not tell them apart."""
    shape = checkpoint.shape
    layer = expert_layer_bytes(checkpoint)
    if not checkpoint.weight_bytes or (checkpoint.is_moe and not (shape.active_experts and layer)):
        return None
    experts = layer * expert_layers(shape)
    shared = checkpoint.weight_bytes - experts
    # Draft layers lie idle, and of an input table one row is read, unless it is also the output head.
    is_tied = shape.values.get("tie_word_embeddings", checkpoint.config.get("tie_word_embeddings", True))
    layer_tables = 2 * shape.size("vocab_size_per_layer_input") * shape.size("hidden_size_per_layer_input")
    for idle in (layer * shape.draft_layers, 0 if is_tied else shape.embedding_bytes, layer_tables * shape.layers):
        shared -= idle if idle < shared else 0
    if not experts:
        return shared, 0
    # What is left beyond that can only be experts that are held in more bits than the config says.
    most = 2 * _DENSE_LAYER * shape.hidden**2 * shape.layers + shape.embedding_bytes
    return min(shared, most), experts + max(0, shared - most)


def bytes_read_per_token(checkpoint: Checkpoint) -> int | None:
    """The weights that one decode step reads for one request, over all GPUs."""
    if (read := weights_read(checkpoint)) is None:
        return None
    shared, experts = read
    return round(shared + experts * checkpoint.shape.active_experts / max(1, checkpoint.shape.experts))
