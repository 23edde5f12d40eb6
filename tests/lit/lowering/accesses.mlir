// RUN: warploom-opt %s -p async-to-ptx -t ptx | filecheck %s

#rows = #tile.layout<reg = [8:d1*1], lane = [32:d1*8], warp = []>

func.func @plan(%fixed: !tile.view<2x256xbf16>, %any: !tile.view<?x?xbf16>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %a = tile.assume %fixed unit 1 align 16 : !tile.view<2x256xbf16>
  %b = tile.assume %any unit 1 align 16 : !tile.view<?x?xbf16>

  // Aligned and provably inside: one unmasked vector each way, and the pairs are never unpacked.
  // CHECK-LABEL: .entry inside_kernel
  // CHECK-NOT:   setp
  // CHECK:       {{^ *}}ld.global.v4.b32 [[WORDS:\{.*\}]], [
  // CHECK-NOT:   setp
  // CHECK:       {{^ *}}st.global.v4.b32 [{{.*}}], [[WORDS]];
  host.launch "inside" blocks %c1 warps 1 {
    %x = tile.load %a[%c0, %c0] axes [0, 1] : !tile.reg<1x256xbf16, #rows>
    tile.store %x, %a[%c1, %c0] axes [0, 1]
  }

  // Unknown extents mask whole vectors, and a start off the vectors' grid makes them single elements.
  // CHECK-LABEL:   .entry edges_kernel
  // CHECK:         @%p{{[0-9]+}} ld.global.v4.b32
  // CHECK-COUNT-8: @%p{{[0-9]+}} st.global.u16
  host.launch "edges" blocks %c1 warps 1 {
    %x = tile.load %b[%c0, %c0] axes [0, 1] : !tile.reg<1x256xbf16, #rows>
    tile.store %x, %b[%c1, %c1] axes [0, 1]
  }

  // Dividing a row by its sum takes one reciprocal, and results are rounded two at a time.
  // CHECK-LABEL:   .entry normalise_kernel
  // CHECK-COUNT-5: shfl.sync.bfly.b32
  // CHECK:         rcp.approx.ftz.f32
  // CHECK-NOT:     rcp
  // CHECK-COUNT-4: cvt.rn.bf16x2.f32
  // CHECK-NEXT:    st.global.v4.b32
  host.launch "normalise" blocks %c1 warps 1 {
    %x = tile.load %a[%c0, %c0] axes [0, 1] : !tile.reg<1x256xbf16, #rows>
    %z = tile.convert %x : !tile.reg<1x256xf32, #rows>
    %sum = tile.reduce add %z axis 1 : !tile.reg<1x1xf32, #tile.layout<reg = [], lane = [32:all], warp = []>>
    %sums = tile.broadcast %sum : !tile.reg<1x256xf32, #rows>
    %share = tile.elementwise div %z, %sums : !tile.reg<1x256xf32, #rows>
    %y = tile.convert %share : !tile.reg<1x256xbf16, #rows>
    tile.store %y, %a[%c0, %c0] axes [0, 1]
  }
  func.return
}
