//! Wraps a function's body in the loop.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Ident, ItemFn, Result, ReturnType};

use crate::arguments::Arguments;

pub fn function(arguments: &Arguments, mut function: ItemFn) -> Result<ItemFn> {
    let signature = &function.sig;
    if let Some(constness) = &signature.constness {
        return Err(Error::new_spanned(constness, "a const fn cannot wait, so it cannot retry"));
    }
    let ReturnType::Type(_, returned) = &signature.output else {
        return Err(Error::new_spanned(
            &signature.ident,
            "#[retry] needs a function that returns a `Result`",
        ));
    };
    let is_async = signature.asyncness.is_some();
    // Hygienic, so that they hide none of the function's own names.
    let [policy, upstream, tries, end, error] = ["policy", "upstream", "tries", "end", "error"]
        .map(|name| Ident::new(name, Span::mixed_site()));

    let given_policy = match &arguments.policy {
        Some(policy) => quote_spanned!(policy.span()=> &#policy),
        None => {
            let (keys, values): (Vec<_>, Vec<_>) = arguments.settings.entries().into_iter().unzip();
            quote!({
                static POLICY: ::std::sync::LazyLock<::doggedly::Policy> =
                    ::std::sync::LazyLock::new(|| ::doggedly::__private::policy(&[#((#keys, #values)),*]));
                &*POLICY
            })
        }
    };
    // Naming the types lets `?`, coercions and closures work as in the plain function. An
    // `impl Trait` cannot be named.
    let types = (!mentions("impl", returned.to_token_stream())).then(|| {
        let result =
            quote_spanned!(returned.span()=> <#returned as ::doggedly::__private::IsResult>);
        quote!(::<#result::Value, #result::Error, _>)
    });
    let hint = types.is_some().then(|| {
        quote!(if let ::std::option::Option::Some(#end) = ::std::option::Option::None::<#returned> {
            return #end;
        })
    });
    let given_upstream = arguments.upstream.iter().map(|it| quote_spanned!(it.span()=> &#it));
    let guarded = arguments.upstream.iter().map(|_| quote!(.upstream(#upstream)));
    // The body of a `&mut self` method needs all of `self`, so no field of it may stay borrowed.
    let is_exclusive = signature.receiver().is_some_and(|it| mentions("mut", it.to_token_stream()));
    let own_policy = (is_exclusive && arguments.policy.is_some())
        .then(|| quote!(let #policy = &::doggedly::Policy::from(#policy.engine().clone());));
    let own_upstream = (is_exclusive && arguments.upstream.is_some())
        .then(|| quote!(let #upstream = &::doggedly::Upstream::clone(#upstream);));
    let rules = arguments.rules.iter().map(|(name, rule)| quote!(.#name(#rule)));
    let name = format!("::{}", signature.ident);

    let (finish, unwrap) = if can_end_without_error(arguments, is_async) {
        (None, quote_spanned!(returned.span()=> #error.into_inner()))
    } else {
        (
            Some(quote!(.must_finish())),
            quote!(#error.into_last_error().expect("every try finished")),
        )
    };
    let body = &function.block.stmts;
    let body = quote!({
        #hint
        #(#body)*
    });
    let step = if is_async {
        quote!(#tries.run(async #body).await)
    } else {
        quote!(#tries.call(|| #body))
    };
    function.block = syn::parse_quote!({
        let #policy: &::doggedly::Policy = #given_policy;
        #(let #upstream: &::doggedly::Upstream = #given_upstream;)*
        #own_policy
        #own_upstream
        let mut #tries = #policy.tries #types()
            .name(::std::concat!(::std::module_path!(), #name))
            #(#guarded)* #(#rules)* #finish
            .start();
        loop {
            if let ::std::option::Option::Some(#end) = #step {
                break #end.map_err(|#error| #unwrap);
            }
        }
    });
    Ok(function)
}

fn can_end_without_error(arguments: &Arguments, is_async: bool) -> bool {
    let settings = &arguments.settings;
    let is_timed =
        arguments.policy.is_some() || settings.deadline.or(settings.attempt_timeout).is_some();
    let judges_values =
        arguments.rules.iter().any(|(name, _)| name == "until" || name == "classify_ok");
    arguments.upstream.is_some() || judges_values || (is_async && is_timed)
}

fn mentions(keyword: &str, tokens: TokenStream) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(word) => word == keyword,
        TokenTree::Group(group) => mentions(keyword, group.stream()),
        _ => false,
    })
}
