// C = A @ B in bf16, accumulated in f32: what an exporter writes for `a @ b`.
//
//   warploom-run examples/matmul.mlir --check
//   warploom-opt examples/matmul.mlir -p lower-to-tile
#each = affine_map<(i, j) -> (i, j)>

func.func @matmul(%a: tensor<512x512xbf16>, %b: tensor<512x512xbf16>) -> tensor<512x512xbf16> {
  %zero = arith.constant 0.0 : f32
  %wide = tensor.empty() : tensor<512x512xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%wide : tensor<512x512xf32>) -> tensor<512x512xf32>
  %sums = linalg.matmul ins(%a, %b : tensor<512x512xbf16>, tensor<512x512xbf16>)
                        outs(%zeros : tensor<512x512xf32>) -> tensor<512x512xf32>
  %narrow = tensor.empty() : tensor<512x512xbf16>
  %c = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel", "parallel"]}
      ins(%sums : tensor<512x512xf32>) outs(%narrow : tensor<512x512xbf16>) {
  ^bb0(%sum: f32, %unused: bf16):
    %rounded = arith.truncf %sum : f32 to bf16
    linalg.yield %rounded : bf16
  } -> tensor<512x512xbf16>
  return %c : tensor<512x512xbf16>
}
