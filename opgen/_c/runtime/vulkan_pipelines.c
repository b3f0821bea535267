/* From a kernel's SPIR-V to a Vulkan pipeline. */
#include "vulkan.h"

#include <stdlib.h>
#include <string.h>

enum { HEADER_WORDS = 5, PUSHED_BYTES = 128 };
enum { EXTENSION = 10, ENTRY_POINT = 15, EXECUTION_MODE = 16, CAPABILITY = 17 };
enum { FLOAT64 = 10, INT64 = 11, DENORM_PRESERVE_MODE = 4459, DENORM_PRESERVE_CAPABILITY = 4464 };
static const char extension[24] = "SPV_KHR_float_controls";
/* A capability, the extension, and a mode for each of three widths. */
enum { ADDED_WORDS = 2 + 1 + sizeof extension / 4 + 3 * 4 };

/* Only a device that can keep subnormals may be asked to, so the request is added here. A module has one entry. */
static size_t keep_subnormals(const uint32_t *code, size_t words, unsigned widths, uint32_t *out) {
  size_t made = HEADER_WORDS;
  memcpy(out, code, 4 * made);
  for (size_t at = made, length; at < words; at += length) {
    length = code[at] >> 16;
    memcpy(out + made, code + at, 4 * length);
    made += length;
    unsigned opcode = code[at] & 0xffff;
    if (widths && opcode == CAPABILITY && (code[at + length] & 0xffff) != CAPABILITY) {
      out[made++] = 2 << 16 | CAPABILITY;
      out[made++] = DENORM_PRESERVE_CAPABILITY;
      out[made++] = (1 + sizeof extension / 4) << 16 | EXTENSION;
      memcpy(out + made, extension, sizeof extension);
      made += sizeof extension / 4;
    }
    for (uint32_t width = 16; opcode == ENTRY_POINT && width <= 64; width *= 2) {
      if (!(widths & width)) continue;
      memcpy(out + made, (uint32_t[]){4 << 16 | EXECUTION_MODE, code[at + 2], DENORM_PRESERVE_MODE, width}, 16);
      made += 4;
    }
  }
  return made;
}

static int make_module(Handle *h, Vulkan *vk, const uint32_t *code, size_t words, VkShaderModule *module) {
  for (const uint32_t *it = code + HEADER_WORDS; (*it & 0xffff) == CAPABILITY; it += 2) {
    const char *lacking = it[1] == FLOAT64 && !vk->has_float64 ? "Float64"
                          : it[1] == INT64 && !vk->has_int64   ? "Int64"
                                                               : NULL;
    if (lacking)
      return og_fail(h, OPGEN_UNIMPLEMENTED, "the call computes in 64 bits, and the device lacks shader%s", lacking);
  }
  uint32_t *patched = malloc(4 * (words + ADDED_WORDS));
  if (!patched) return og_no_memory(h);
  VkShaderModuleCreateInfo request = {TYPE(SHADER_MODULE_CREATE_INFO), .pCode = patched};
  request.codeSize = 4 * keep_subnormals(code, words, vk->subnormal_widths, patched);
  VkResult result = vk->CreateShaderModule(vk->device, &request, NULL, module);
  free(patched);
  return og_check_vulkan(h, result, "loading a kernel");
}

static int make_layout(Handle *h, Vulkan *vk, uint32_t count) {
  Layout *layout = &vk->layouts[count];
  VkDescriptorSetLayoutBinding bindings[MAX_BINDINGS];
  for (uint32_t i = 0; i < count; i++)
    bindings[i] =
        (VkDescriptorSetLayoutBinding){i, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT, NULL};
  VkDescriptorSetLayoutCreateInfo set = {TYPE(DESCRIPTOR_SET_LAYOUT_CREATE_INFO), .bindingCount = count,
                                         .pBindings = bindings};
  if (!layout->set) CHECK(h, "a kernel's layout", vk->CreateDescriptorSetLayout(vk->device, &set, NULL, &layout->set));
  VkPushConstantRange constants = {VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSHED_BYTES};
  VkPipelineLayoutCreateInfo request = {TYPE(PIPELINE_LAYOUT_CREATE_INFO), .setLayoutCount = 1,
                                        .pSetLayouts = &layout->set, .pushConstantRangeCount = 1,
                                        .pPushConstantRanges = &constants};
  return og_check_vulkan(h, vk->CreatePipelineLayout(vk->device, &request, NULL, &layout->pipeline),
                         "a kernel's layout");
}

int og_make_pipeline(Handle *h, uint32_t number, uint32_t bindings) {
  Vulkan *vk = h->device;
  const Kernel *kernel = &og_bundle.kernels[number];
  if (!vk->layouts[bindings].pipeline) TRY(make_layout(h, vk, bindings));
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfoEXT size = {
      TYPE(PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO_EXT), .requiredSubgroupSize = h->target->lanes};
  VkComputePipelineCreateInfo request = {TYPE(COMPUTE_PIPELINE_CREATE_INFO), .layout = vk->layouts[bindings].pipeline};
  request.stage = (VkPipelineShaderStageCreateInfo){TYPE(PIPELINE_SHADER_STAGE_CREATE_INFO), .pName = kernel->name,
                                                    .pNext = vk->sets_subgroup_size ? &size : NULL,
                                                    .stage = VK_SHADER_STAGE_COMPUTE_BIT};
  void *code = og_unpack(&og_images[kernel->image]);
  int error =
      code ? make_module(h, vk, code, og_images[kernel->image].bytes / 4, &request.stage.module) : og_no_memory(h);
  free(code);
  if (error) return error;
  VkResult result = vk->CreateComputePipelines(vk->device, VK_NULL_HANDLE, 1, &request, NULL, &vk->pipelines[number]);
  vk->DestroyShaderModule(vk->device, request.stage.module, NULL);
  return og_check_vulkan(h, result, "compiling a kernel");
}
