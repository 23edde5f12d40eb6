// RUN: warploom-opt %s -p 'tile-stage-operands,tile-assign-layouts,async-schedule,async-insert-channels,async-split-roles,async-load-indices-ahead' | filecheck %s

// The page is looked up one iteration early, and never for an iteration that does not run.
// The consumer's own lookup stays where it is.
// CHECK-LABEL: warp.role "load"
// CHECK:         scf.if
// CHECK-NEXT:      tile.gather %table[%c0]
// CHECK:         scf.for %i = {{.*}} iter_args([[PAGE:%\w+]] =
// CHECK:           [[NEXT:%\w+]] = tile.elementwise select {{.*}}, %i : index
// CHECK-NEXT:      tile.gather %table{{\[}}[[NEXT]]]
// CHECK-NEXT:      tile.convert [[PAGE]]
// CHECK:           tile.fetch
// CHECK-LABEL: warp.role "compute"
// CHECK:         scf.for [[I:%\w+]] =
// CHECK:           tile.gather %scales{{\[}}[[I]]]
func.func @pages(%any: !tile.view<?x?x?xf16>, %table: !tile.view<?xi32>, %scales: !tile.view<?xf32>, %y: !tile.view<?x?xf32>, %count: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %cache = tile.assume %any unit 2 align 16 : !tile.view<?x?x?xf16>
  host.launch "k" blocks %c1 warps 4 attributes {schedule = #schedule.launch<managed>} {
    scf.for %i = %c0 to %count step %c1 {
      %found = tile.gather %table[%i] : i32
      %page = tile.convert %found : index
      %x = tile.load %cache[%page, %c0, %c0] axes [1, 2] : !tile.reg<64x64xf16>
      %square = tile.matmul %x, %x : !tile.reg<64x64xf32>
      %scale = tile.gather %scales[%i] : f32
      %scaled = tile.elementwise mul %square, %scale : !tile.reg<64x64xf32>
      tile.store %scaled, %y[%c0, %c0] axes [0, 1]
    }
  }
  func.return
}
