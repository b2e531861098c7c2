from collections import defaultdict

from quantkit.cli.common import Json, Model, print_json, print_rows


def inspect(model: Model, json: Json = False) -> None:
    """Validate a checkpoint, and list its layers' formats and sizes."""
    from quantkit.checkpoint.contents import read_contents
    from quantkit.checkpoint.hub import locate
    from quantkit.checkpoint.summary import abridge, size

    contents = read_contents(locate(model))
    if json:
        print_json(contents)
        return
    rows = [("Model", ", ".join(contents["architectures"]) or "unknown"), ("Size", size(contents["bytes"]))]
    if contents["layers"]:
        rows.append(("Quantised", f"{len(contents['layers'])} layers, at {contents['bits']:.3f} bits a weight"))
        rows.append(("Dense", size(contents["dense_bytes"])))
    else:
        rows.append(("Quantised", f"by {contents['quant_method']}" if contents["quant_method"] else "no"))
    alike = defaultdict(list)
    for name, layer in contents["layers"].items():
        n, k = layer["shape"]
        alike[f"{layer['format']:<5} {n:>6} x {k:<6} {layer['bits']:.3f} bits"].append(name)
    print_rows(rows)
    if alike:
        print()
        print_rows((kind, abridge(names)) for kind, names in alike.items())
