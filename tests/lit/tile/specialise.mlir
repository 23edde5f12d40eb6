// RUN: warploom-opt %s --split-input-file -p 'tile-specialise' | filecheck %s

// An argument is likely to be dense and aligned.
// CHECK-LABEL: @unknown
// CHECK:         [[FITS:%.*]] = host.fits %x unit 1 align 16
// CHECK-NEXT:    scf.if [[FITS]]
// CHECK-NEXT:    tile.assume %x unit 1 align 16
// CHECK-NEXT:    tile.grid "k"
// CHECK:         } else {
// CHECK-NEXT:    tile.grid "k_strided"
func.func @unknown(%x: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x64xf32>
    tile.store %t, %x[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// Rows of 24 bytes can be aligned to at most 8 bytes.
// CHECK-LABEL: @odd_rows
// CHECK:         host.fits %x unit 1 align 8
func.func @odd_rows(%x: !tile.view<8x6xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x64xf32>
    tile.store %t, %x[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// An alignment that is already proven needs no test.
// CHECK-LABEL: @certain
// CHECK-NOT:     host.fits
// CHECK:         func.return
func.func @certain(%x_any: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %x = tile.assume %x_any unit 1 align 16 : !tile.view<?x?xf32>
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %t = tile.load %x[%c0, %c0] axes [0, 1] : !tile.reg<64x64xf32>
    tile.store %t, %x[%c0, %c0] axes [0, 1]
  }
  func.return
}

// -----

// A slice made in the kernel takes its strides and extents from the assumed view, and so has its alignment.
// CHECK-LABEL: @slice
// CHECK:         [[DENSE:%.*]] = tile.assume %x unit 1 align 16
// CHECK-DAG:     [[WIDTH:%.*]] = tile.dim [[DENSE]], 1
// CHECK-DAG:     [[PITCH:%.*]] = tile.stride [[DENSE]], 0
// CHECK-DAG:     [[STEP:%.*]] = tile.stride [[DENSE]], 1
// CHECK:         tile.view [[DENSE]] offset %c0 sizes [%i, [[WIDTH]]] strides {{\[}}[[PITCH]], [[STEP]]]
// CHECK:         tile.view %x offset %c0 sizes [%{{.*}}, %width] strides [%pitch, %step]
func.func @slice(%x: !tile.view<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %width = tile.dim %x, 1
  %pitch = tile.stride %x, 0
  %step = tile.stride %x, 1
  tile.grid "k" (%i) to (%c1) step (%c1) {
    %top = tile.view %x offset %c0 sizes [%i, %width] strides [%pitch, %step] : !tile.view<?x?xf32>
    %t = tile.load %top[%c0, %c0] axes [0, 1] : !tile.reg<64x64xf32>
    tile.store %t, %top[%c0, %c0] axes [0, 1]
  }
  func.return
}
