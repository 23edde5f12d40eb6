// RUN: warploom-opt %s -p 'tile-stage-operands,tile-stage-gathers' | filecheck %s

// Rows that start on a vector are copied. Those that may start anywhere stay a gather.
// CHECK-LABEL: @rows
// CHECK:         tile.fetch %x[{{.*}}] axes [] into %gathered
// CHECK:         %b = tile.gather %x
// CHECK:         tile.write %b
func.func @rows(%x_any: !tile.view<?x?xf16>, %table: !tile.view<?x?xi32>, %y: !tile.view<?x?xf32>, %start: i32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xf16>
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    %column = tile.load %table[%c0, %c0] axes [0, 1] : !tile.reg<64x1xi32>
    %rows = tile.broadcast %column : !tile.reg<64x64xi32>
    %columns = tile.iota 1 : !tile.reg<64x64xi32>
    %shifted = tile.elementwise add %columns, %start : !tile.reg<64x64xi32>
    %a = tile.gather %x[%rows, %columns] : !tile.reg<64x64xf16>
    %b = tile.gather %x[%rows, %shifted] : !tile.reg<64x64xf16>
    %product = tile.matmul %a, %b : !tile.reg<64x64xf32>
    tile.store %product, %y[%c0, %c0] axes [0, 1]
  }
  func.return
}
