<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<!-- Made up after a DGX H100: on each socket, four GPUs that share a PCI switch with a compute NIC
     each, and a storage NIC of two ports that is straight on the CPU. -->
<topology version="2.0">
<object type="Machine" os_index="0" cpuset="0x3" complete_cpuset="0x3" nodeset="0x3" complete_nodeset="0x3" allowed_cpuset="0x3" allowed_nodeset="0x3">
 <object type="Package" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1">
  <object type="NUMANode" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
  <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
  <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[10-14]">
   <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[11-14]" pci_busid="0000:10:01.0">
    <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[12-14]" pci_busid="0000:11:00.0">
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[13-13]" pci_busid="0000:12:00.0">
      <object type="PCIDev" pci_busid="0000:13:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00"><object type="OSDev" name="mlx5_0" osdev_type="3"/></object>
     </object>
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[14-14]" pci_busid="0000:12:01.0">
      <object type="PCIDev" pci_busid="0000:14:00.0" pci_type="0302 [10de:2330] [0000:0000] 00"/>
  </object></object></object></object>
  <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[20-24]">
   <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[21-24]" pci_busid="0000:20:01.0">
    <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[22-24]" pci_busid="0000:21:00.0">
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[23-23]" pci_busid="0000:22:00.0">
      <object type="PCIDev" pci_busid="0000:23:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00"><object type="OSDev" name="mlx5_3" osdev_type="3"/></object>
     </object>
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[24-24]" pci_busid="0000:22:01.0">
      <object type="PCIDev" pci_busid="0000:24:00.0" pci_type="0302 [10de:2330] [0000:0000] 00"/>
  </object></object></object></object>
  <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[30-34]">
   <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[31-34]" pci_busid="0000:30:01.0">
    <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[32-34]" pci_busid="0000:31:00.0">
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[33-33]" pci_busid="0000:32:00.0">
      <object type="PCIDev" pci_busid="0000:33:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00"><object type="OSDev" name="mlx5_4" osdev_type="3"/></object>
     </object>
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[34-34]" pci_busid="0000:32:01.0">
      <object type="PCIDev" pci_busid="0000:34:00.0" pci_type="0302 [10de:2330] [0000:0000] 00"/>
  </object></object></object></object>
  <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[40-44]">
   <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[41-44]" pci_busid="0000:40:01.0">
    <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[42-44]" pci_busid="0000:41:00.0">
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[43-43]" pci_busid="0000:42:00.0">
      <object type="PCIDev" pci_busid="0000:43:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00"><object type="OSDev" name="mlx5_5" osdev_type="3"/></object>
     </object>
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[44-44]" pci_busid="0000:42:01.0">
      <object type="PCIDev" pci_busid="0000:44:00.0" pci_type="0302 [10de:2330] [0000:0000] 00"/>
  </object></object></object></object>
  <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[50-51]">
   <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[51-51]" pci_busid="0000:50:01.0">
    <object type="PCIDev" pci_busid="0000:51:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00"><object type="OSDev" name="mlx5_1" osdev_type="3"/></object>
    <object type="PCIDev" pci_busid="0000:51:00.1" pci_type="0207 [15b3:1021] [0000:0000] 00"><object type="OSDev" name="mlx5_2" osdev_type="3"/></object>
  </object></object>
 </object>
 <object type="Package" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2">
  <object type="NUMANode" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
  <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
  <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[90-94]">
   <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[91-94]" pci_busid="0000:90:01.0">
    <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[92-94]" pci_busid="0000:91:00.0">
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[93-93]" pci_busid="0000:92:00.0">
      <object type="PCIDev" pci_busid="0000:93:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00"><object type="OSDev" name="mlx5_6" osdev_type="3"/></object>
     </object>
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[94-94]" pci_busid="0000:92:01.0">
      <object type="PCIDev" pci_busid="0000:94:00.0" pci_type="0302 [10de:2330] [0000:0000] 00"/>
  </object></object></object></object>
  <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[a0-a4]">
   <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[a1-a4]" pci_busid="0000:a0:01.0">
    <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[a2-a4]" pci_busid="0000:a1:00.0">
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[a3-a3]" pci_busid="0000:a2:00.0">
      <object type="PCIDev" pci_busid="0000:a3:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00"><object type="OSDev" name="mlx5_9" osdev_type="3"/></object>
     </object>
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[a4-a4]" pci_busid="0000:a2:01.0">
      <object type="PCIDev" pci_busid="0000:a4:00.0" pci_type="0302 [10de:2330] [0000:0000] 00"/>
  </object></object></object></object>
  <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[b0-b4]">
   <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[b1-b4]" pci_busid="0000:b0:01.0">
    <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[b2-b4]" pci_busid="0000:b1:00.0">
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[b3-b3]" pci_busid="0000:b2:00.0">
      <object type="PCIDev" pci_busid="0000:b3:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00"><object type="OSDev" name="mlx5_10" osdev_type="3"/></object>
     </object>
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[b4-b4]" pci_busid="0000:b2:01.0">
      <object type="PCIDev" pci_busid="0000:b4:00.0" pci_type="0302 [10de:2330] [0000:0000] 00"/>
  </object></object></object></object>
  <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[c0-c4]">
   <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[c1-c4]" pci_busid="0000:c0:01.0">
    <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[c2-c4]" pci_busid="0000:c1:00.0">
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[c3-c3]" pci_busid="0000:c2:00.0">
      <object type="PCIDev" pci_busid="0000:c3:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00"><object type="OSDev" name="mlx5_11" osdev_type="3"/></object>
     </object>
     <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[c4-c4]" pci_busid="0000:c2:01.0">
      <object type="PCIDev" pci_busid="0000:c4:00.0" pci_type="0302 [10de:2330] [0000:0000] 00"/>
  </object></object></object></object>
  <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[d0-d1]">
   <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[d1-d1]" pci_busid="0000:d0:01.0">
    <object type="PCIDev" pci_busid="0000:d1:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00"><object type="OSDev" name="mlx5_7" osdev_type="3"/></object>
    <object type="PCIDev" pci_busid="0000:d1:00.1" pci_type="0207 [15b3:1021] [0000:0000] 00"><object type="OSDev" name="mlx5_8" osdev_type="3"/></object>
  </object></object>
 </object>
</object>
</topology>
