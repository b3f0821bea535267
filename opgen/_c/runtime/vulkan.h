/* A Vulkan device. Only Vulkan's headers are needed: its loader is opened at run time. */
#ifndef OPGEN_VULKAN_H
#define OPGEN_VULKAN_H

#include "runtime.h"

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#pragma GCC visibility push(hidden)

#define VULKAN_FUNCTIONS(F)                                                                                            \
  F(DestroyInstance)                                                                                                   \
  F(EnumeratePhysicalDevices)                                                                                          \
  F(EnumerateDeviceExtensionProperties) F(GetPhysicalDeviceProperties) F(GetPhysicalDeviceProperties2)                 \
      F(GetPhysicalDeviceFeatures2) F(GetPhysicalDeviceMemoryProperties) F(GetPhysicalDeviceQueueFamilyProperties)     \
          F(CreateDevice) F(DestroyDevice) F(GetDeviceQueue) F(QueueSubmit) F(CreateFence) F(DestroyFence)             \
              F(ResetFences) F(GetFenceStatus) F(WaitForFences) F(CreateBuffer) F(DestroyBuffer)                       \
                  F(GetBufferMemoryRequirements) F(AllocateMemory) F(FreeMemory) F(BindBufferMemory) F(MapMemory)      \
                      F(CreateShaderModule) F(DestroyShaderModule) F(CreateDescriptorSetLayout)                        \
                          F(DestroyDescriptorSetLayout) F(CreatePipelineLayout) F(DestroyPipelineLayout)               \
                              F(CreateComputePipelines) F(DestroyPipeline) F(CreateDescriptorPool)                     \
                                  F(DestroyDescriptorPool) F(ResetDescriptorPool) F(AllocateDescriptorSets)            \
                                      F(UpdateDescriptorSets) F(CreateCommandPool) F(DestroyCommandPool)               \
                                          F(AllocateCommandBuffers) F(BeginCommandBuffer) F(EndCommandBuffer)          \
                                              F(ResetCommandBuffer) F(CmdBindPipeline) F(CmdBindDescriptorSets)        \
                                                  F(CmdPushConstants) F(CmdDispatch) F(CmdCopyBuffer) F(CmdFillBuffer) \
                                                      F(CmdPipelineBarrier)

#define TYPE(name) .sType = VK_STRUCTURE_TYPE_##name

typedef enum { ON_DEVICE, TO_DEVICE, TO_HOST } Home;
typedef struct {
  VkBuffer buffer;
  VkDeviceMemory memory;
  uint64_t bytes;
  char *mapped;
} Buffer;
typedef struct {
  VkDescriptorSetLayout set;
  VkPipelineLayout pipeline;
} Layout;

typedef struct {
#define DECLARE(name) PFN_vk##name name;
  VULKAN_FUNCTIONS(DECLARE)
#undef DECLARE
  VkInstance instance;
  VkDevice device;
  VkQueue queue;
  VkFence fence;
  VkCommandPool pool;
  VkCommandBuffer transfers;
  VkPhysicalDeviceMemoryProperties memory;
  uint64_t binding_bytes;
  unsigned subnormal_widths; /* The sum of those of the floats whose subnormals it keeps when asked to. */
  bool sets_subgroup_size, has_float64, has_int64;
  Layout layouts[MAX_BINDINGS + 1]; /* By the number of bindings. */
  VkPipeline *pipelines;            /* For each kernel, once a call has needed it. */
  /* A call's inputs and tables go through `sent` to `inputs`, and its results from `outputs` through `received`. */
  Buffer status, arena, sent, inputs, outputs, received;
  uint64_t generation; /* It changes when one of those is replaced. */
} Vulkan;

int og_check_vulkan(Handle *, VkResult, const char *action);
#define CHECK(h, action, call) TRY(og_check_vulkan(h, call, action))

int og_make_buffer(Handle *, Buffer *, uint64_t bytes, Home);
void og_free_buffer(Vulkan *, Buffer *);
int og_vulkan_upload(Handle *, void *stream, Memory, uint64_t offset, const void *data, uint64_t bytes);
int og_vulkan_play(Handle *, Plan *, void *stream);
void og_vulkan_forget(Handle *, void *recording);
int og_make_pipeline(Handle *, uint32_t kernel, uint32_t bindings);

#pragma GCC visibility pop
#endif
