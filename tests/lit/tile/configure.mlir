// RUN: warploom-opt %s --split-input-file --verify-diagnostics -p 'tile-configure{stages=3 exact=true}' | filecheck %s

// An override that is given replaces the grid's own value. The grid's other values stay.
// CHECK:         module attributes {warploom.arch = "sm_90a", warploom.exact}
// CHECK:         stages 3 cluster 2 {
func.func @overrides() {
  %c1 = arith.constant 1 : index
  tile.grid "k" (%i) to (%c1) step (%c1) stages 5 cluster 2 {
  }
  func.return
}
