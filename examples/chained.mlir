// Two chained matmuls in a loop, inside a conditional, written at the `tile` level:
//
//     out = relu(x @ up) @ down    for the tiles of rows that start before `live`; zeros for the others
//
// There is no role, barrier or stage here. `warploom-opt examples/chained.mlir -p lower-to-async` shows them.
func.func @chained(
    %x: !tile.view<512x128xbf16>, %up: !tile.view<128x384xbf16>, %down: !tile.view<384x128xbf16>, %live: index
) -> !tile.view<512x128xf32> {
  %c0 = arith.constant 0 : index
  %c128 = arith.constant 128 : index
  %rows = tile.dim %x, 0
  %hidden = tile.dim %up, 1
  %out = host.alloc () : !tile.view<512x128xf32>
  tile.grid "chained" (%i) to (%rows) step (%c128) {
    %zero = arith.constant 0.0 : f32
    %zeros = tile.splat %zero : !tile.reg<128x128xf32>
    %wanted = arith.cmpi slt, %i, %live : index
    %result = scf.if %wanted -> (!tile.reg<128x128xf32>) {
      %block = tile.load %x[%i, %c0] axes [0, 1] : !tile.reg<128x128xbf16>
      %total = scf.for %h = %c0 to %hidden step %c128 iter_args(%sum = %zeros) -> (!tile.reg<128x128xf32>) {
        %first = tile.load %up[%c0, %h] axes [0, 1] : !tile.reg<128x128xbf16>
        %inner = tile.matmul %block, %first : !tile.reg<128x128xf32>
        %active = tile.elementwise max %inner, %zero : !tile.reg<128x128xf32>
        %narrow = tile.convert %active : !tile.reg<128x128xbf16>
        %second = tile.load %down[%h, %c0] axes [0, 1] : !tile.reg<128x128xbf16>
        %next = tile.matmul %narrow, %second plus %sum : !tile.reg<128x128xf32>
        scf.yield %next : !tile.reg<128x128xf32>
      }
      scf.yield %total : !tile.reg<128x128xf32>
    } else {
      scf.yield %zeros : !tile.reg<128x128xf32>
    }
    tile.store %result, %out[%i, %c0] axes [0, 1]
  }
  func.return %out : !tile.view<512x128xf32>
}
