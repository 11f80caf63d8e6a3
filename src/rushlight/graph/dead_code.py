"""Removes nodes that nothing needs. Safe on graphs that write in place."""

from torch.fx import GraphModule

from rushlight.graph.operators import calls_custom_operator, is_pure


def remove_dead_code(module: GraphModule) -> None:
    """Keeps every write, check, random draw and custom operator, and whatever they read."""
    for node in reversed(module.graph.nodes):
        if not node.users and is_pure(node) and not calls_custom_operator(node):
            module.graph.erase_node(node)
    used = {str(node.target).split(".")[0] for node in module.graph.find_nodes(op="get_attr")}
    for name, child in list(module.named_children()):
        if isinstance(child, GraphModule) and name not in used:
            delattr(module, name)
