// RUN: warploom-opt %s --split-input-file -p tile-persist,tile-split-rows | filecheck %s

// A tile that is too large for one block is divided, and summed across the cluster. One block stores the sum.
// CHECK-LABEL: @wide
// CHECK:         host.launch "wide" blocks %{{.*}} warps {{.*}} cluster [[BLOCKS:[0-9]]]
// CHECK:           %rank = warp.rank
// CHECK:           mbarrier.init %landed arrivals 1
// CHECK-NEXT:      mbarrier.fence
// CHECK-NEXT:      warp.cluster_arrive relaxed
// CHECK:           tile.load
// CHECK-NOT:       65536xf32
// CHECK:           [[PART:%.*]] = tile.reduce add
// CHECK-NEXT:      warp.cluster_wait
// CHECK:           mbarrier.arrive %landed[{{.*}}] per role expect
// CHECK-NEXT:      async_copy.send [[PART]] into %partials[{{.*}}] to {{.*}} signal %landed
// CHECK:           mbarrier.wait %landed
// CHECK-NEXT:      tile.read %partials[{{.*}}] : !tile.reg<[[BLOCKS]]xf32>
// CHECK-NEXT:      [[SUM:%.*]] = tile.reduce add
// CHECK:           arith.cmpi eq, %rank
// CHECK-NEXT:      scf.if
// CHECK-NEXT:        tile.store [[SUM]]
func.func @wide(%x: !tile.view<4x65536xf32>, %y: !tile.view<4xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  tile.grid "wide" (%i) to (%c4) step (%c1) {
    %row = tile.load %x[%i, %c0] axes [1] : !tile.reg<65536xf32>
    %sum = tile.reduce add %row axis 0 : !tile.reg<1xf32>
    tile.store %sum, %y[%i] axes [0]
  }
  func.return
}

// -----

// If the segments overrun the axis, the view is cut at the window's end and the reduction ignores the excess.
// CHECK-LABEL: @ragged
// CHECK:         host.launch "ragged" {{.*}} cluster 2
// CHECK:           [[CUT:%.*]] = tile.view %x {{.*}} : !tile.view<101xf32>
// CHECK:           tile.load [[CUT]][{{.*}}] axes [0] : !tile.reg<64xf32>
// CHECK:           [[MASKED:%.*]] = tile.elementwise select
// CHECK-NEXT:      tile.reduce max [[MASKED]]
func.func @ragged(%x: !tile.view<500xf32>, %y: !tile.view<1xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  tile.grid "ragged" (%i) to (%c1) step (%c1) cluster 2 {
    %row = tile.load %x[%c0] axes [0] : !tile.reg<101xf32>
    %top = tile.reduce max %row axis 0 : !tile.reg<1xf32>
    tile.store %top, %y[%i] axes [0]
  }
  func.return
}

// -----

// A scan moves elements along the axis, so one block keeps the whole axis.
// CHECK-LABEL: @scan
// CHECK-NOT:     cluster
// CHECK:         tile.scan add {{.*}} : !tile.reg<256xf32>
func.func @scan(%x: !tile.view<256xf32>) {
  %c1 = arith.constant 1 : index
  tile.grid "scan" (%i) to (%c1) step (%c1) cluster 2 {
    %row = tile.load %x[%i] axes [0] : !tile.reg<256xf32>
    %sums = tile.scan add %row axis 0 : !tile.reg<256xf32>
    tile.store %sums, %x[%i] axes [0]
  }
  func.return
}

// -----

// The axis is not divided if one block would overwrite an element that its neighbour has yet to read.
// CHECK-LABEL: @shift
// CHECK-NOT:     cluster
// CHECK:         tile.load {{.*}} : !tile.reg<256xf32>
func.func @shift(%x: !tile.view<257xf32>) {
  %c1 = arith.constant 1 : index
  tile.grid "shift" (%i) to (%c1) step (%c1) cluster 2 {
    %row = tile.load %x[%i] axes [0] : !tile.reg<256xf32>
    tile.store %row, %x[%c1] axes [0]
  }
  func.return
}
