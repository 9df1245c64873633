//! Modules and libraries. No image is read: each has the same globals, and kernels that do nothing.

use super::prelude::*;
use crate::model::module::Module;
use crate::model::new_handle;

const GLOBALS: [(&str, usize); 3] = [("counter", 4), ("table", 4096), ("big", 4 << 20)];
/// The one function that no image has.
const MISSING_FUNCTION: &str = "missing";

fn add(gpu: &mut Gpu, out: Out<Handle>, image: usize, context: Option<Handle>) -> Status {
    ensure(image != 0, INVALID_VALUE)?;
    out.check()?;
    let module = gpu.modules.add(Module {
        context,
        globals: Default::default(),
        functions: Default::default(),
        attributes: Default::default(),
    });
    out.set(module)
}

entry_points!(
    #[export(cuModuleLoadData = 2000, cuModuleLoadFatBinary = 2000)]
    fn load_module(gpu: &mut Gpu, out: Out<Handle>, image: usize) -> Status {
        let (context, _) = gpu.current()?;
        add(gpu, out, image, Some(context))
    }

    #[export(cuModuleLoadDataEx = 2010)]
    fn load_module_with_options(
        gpu: &mut Gpu,
        out: Out<Handle>,
        image: usize,
        _count: u32,
        _options: usize,
        _values: usize,
    ) -> Status {
        load_module(gpu, out, image)
    }

    #[export(cuModuleLoad = 2000)]
    fn load_module_file(gpu: &mut Gpu, out: Out<Handle>, path: Text) -> Status {
        let path = path.get().ok_or(INVALID_VALUE)?;
        ensure(std::path::Path::new(&*path).is_file(), FILE_NOT_FOUND)?;
        load_module(gpu, out, path.as_ptr() as usize)
    }

    #[export(cuLibraryLoadData = 12000)]
    fn load_library(
        gpu: &mut Gpu,
        out: Out<Handle>,
        image: usize,
        _jit_options: usize,
        _jit_values: usize,
        _jit_count: u32,
        _options: usize,
        _values: usize,
        _count: u32,
    ) -> Status {
        add(gpu, out, image, None)
    }

    #[export(cuModuleUnload = 2000, cuLibraryUnload = 12000)]
    fn unload(gpu: &mut Gpu, module: Handle) -> Status {
        let globals = gpu.modules.remove(module)?.globals;
        globals
            .into_values()
            .for_each(|address| gpu.memory.remove(address));
        Ok(())
    }

    // A global gets its memory when it is first asked for, as under lazy loading.
    #[export(cuModuleGetGlobal_v2 = 3020, cuLibraryGetGlobal = 12000)]
    fn get_global(
        gpu: &mut Gpu,
        address: Out<usize>,
        bytes: Out<usize>,
        module: Handle,
        name: Text,
    ) -> Status {
        let wanted = name.get().ok_or(INVALID_VALUE)?;
        let owner = gpu.modules.get(module)?.context.unwrap_or(0);
        let (context, device) = gpu.context(owner).map(|(handle, it)| (handle, it.device))?;
        let (name, size) = GLOBALS
            .into_iter()
            .find(|(name, _)| *name == wanted)
            .ok_or(NOT_FOUND)?;
        if !gpu
            .modules
            .get(module)?
            .globals
            .contains_key(&(context, name))
        {
            let address = gpu.allocate(Region::new(Kind::Global, size, device, context))?;
            gpu.modules
                .get(module)?
                .globals
                .insert((context, name), address);
            gpu.fill(context, address, size, &[0])?;
        }
        address.set_optional(gpu.modules.get(module)?.globals[&(context, name)]);
        bytes.set_optional(size);
        Ok(())
    }

    #[export(cuModuleGetFunction = 2000, cuLibraryGetKernel = 12000)]
    fn get_function(gpu: &mut Gpu, out: Out<Handle>, module: Handle, name: Text) -> Status {
        let (name, module) = (name.get().ok_or(INVALID_VALUE)?, gpu.modules.get(module)?);
        ensure(name != MISSING_FUNCTION, NOT_FOUND)?;
        out.set(
            *module
                .functions
                .entry(name.into())
                .or_insert_with(new_handle),
        )
    }

    #[export(cuLaunchKernel = 4000, cuLaunchKernel_ptsz = 7000)]
    fn launch(
        gpu: &mut Gpu,
        function: Handle,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        x: u32,
        y: u32,
        z: u32,
        _shared: u32,
        stream: Handle,
        _parameters: usize,
        _extra: usize,
    ) -> Status {
        let mut functions = gpu
            .modules
            .0
            .values()
            .flat_map(|module| module.functions.values());
        ensure(functions.any(|&it| it == function), INVALID_HANDLE)?;
        ensure(
            ![grid_x, grid_y, grid_z, x, y, z].contains(&0),
            INVALID_VALUE,
        )?;
        gpu.submit(stream, Op::Nothing).map(drop)
    }
);
