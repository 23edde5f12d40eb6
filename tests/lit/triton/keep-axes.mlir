// RUN: warploom-opt %s -p tt-keep-axes | filecheck %s

// A running maximum keeps its axis through the loop, and drops it only where it is stored.
// CHECK-LABEL: @running
// CHECK:         scf.for {{.*}} -> (!tile.reg<8x1xf32>)
// CHECK:           %peak = tile.reduce maxnum
// CHECK-NEXT:      %next = tile.elementwise maxnum %old, %peak : !tile.reg<8x1xf32>
// CHECK-NEXT:      tile.broadcast %next
// CHECK:         %[[FLAT:.*]] = tile.reshape %last : !tile.reg<8xf32>
// CHECK-NEXT:    tile.store %[[FLAT]]
func.func @running(%x: !tile.view<?x?xf32>, %n: index, %lowest: f32) {
  tile.grid "running" (%i) to (%n) step (%n) {
    %first = tile.splat %lowest : !tile.reg<8xf32>
    %last = scf.for %k = %i to %n step %n iter_args(%old = %first) -> (!tile.reg<8xf32>) {
      %s = tile.load %x[%i, %k] axes [0, 1] : !tile.reg<8x16xf32>
      %peak = tile.reduce maxnum %s axis 1 : !tile.reg<8x1xf32>
      %dropped = tile.reshape %peak : !tile.reg<8xf32>
      %next = tile.elementwise maxnum %old, %dropped : !tile.reg<8xf32>
      %column = tile.reshape %next : !tile.reg<8x1xf32>
      %wide = tile.broadcast %column : !tile.reg<8x16xf32>
      tile.store %wide, %x[%i, %k] axes [0, 1]
      scf.yield %next : !tile.reg<8xf32>
    }
    tile.store %last, %x[%i, %i] axes [0]
  }
  func.return
}
