"""The graphs that the suites compile."""


def gemm(m: int | None, n: int | None, k: int | None, layout: str = "kn") -> str:
    """bf16 in and out, summed in f32. None is a `?`, and `layout` gives B as [K,N] (`kn`) or [N,K] (`nk`)."""
    extents = {axis: "?" if extent is None else str(extent) for axis, extent in zip("mnk", (m, n, k))}

    def tensor(axes: str, element: str) -> str:
        return f"tensor<{'x'.join(extents[axis] for axis in axes)}x{element}>"

    a, b, sums, c = tensor("mk", "bf16"), tensor(layout, "bf16"), tensor("mn", "f32"), tensor("mn", "bf16")
    sizes = ", ".join(f"%{axis}" for axis in "mn" if extents[axis] == "?")
    return f"""
func.func @matmul(%a: {a}, %b: {b}) -> {c} {{
  %rows = arith.constant 0 : index
  %columns = arith.constant {layout.index("n")} : index
  %m = tensor.dim %a, %rows : {a}
  %n = tensor.dim %b, %columns : {b}
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty({sizes}) : {sums}
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : {sums}) -> {sums}
  %sums = linalg.generic {{
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> ({", ".join(layout)})>,
                       affine_map<(m, n, k) -> (m, n)>],
      iterator_types = ["parallel", "parallel", "reduction"]}}
      ins(%a, %b : {a}, {b}) outs(%zeros : {sums}) {{
  ^body(%x: bf16, %y: bf16, %sum: f32):
    %left = arith.extf %x : bf16 to f32
    %right = arith.extf %y : bf16 to f32
    %product = arith.mulf %left, %right : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  }} -> {sums}
  %out = tensor.empty({sizes}) : {c}
  %c = linalg.generic {{
      indexing_maps = [affine_map<(m, n) -> (m, n)>, affine_map<(m, n) -> (m, n)>],
      iterator_types = ["parallel", "parallel"]}}
      ins(%sums : {sums}) outs(%out : {c}) {{
  ^body(%sum: f32, %unused: bf16):
    %rounded = arith.truncf %sum : f32 to bf16
    linalg.yield %rounded : bf16
  }} -> {c}
  func.return %c : {c}
}}
"""
