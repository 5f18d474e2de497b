"""Curvature products on named tensors, for comparison with the float64 reference."""

from mnistlm.curvature.parameter_vector import ParameterVectorizer


def multiply_tensors(create_product, direction, samples):
    """Return a product over the tensors in `direction`. `create_product` is a session's method."""
    masks = {name: create_product.__self__.net.masks[name] for name in direction}
    vectorizer = ParameterVectorizer(masks)
    product = create_product(samples, masks)
    return vectorizer.unflatten(product.multiply(vectorizer.flatten(direction)))
