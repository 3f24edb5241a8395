// nginx does the proxying. This only checks the key, and says where a request goes.
import fs from 'fs';
import hashing from 'crypto';

// Read for each request, so that traffic moves with no reload. The file is replaced whole.
function table() {
    return JSON.parse(fs.readFileSync('/tmp/gateway/routes.json', 'utf8'));
}

function digest(text) {
    return hashing.createHash('sha256').update(text).digest('hex');
}

function origin(r) {
    var from = r.headersIn.Origin, allowed = from ? table().origins : [];
    return allowed.includes('*') || allowed.includes((from || '').toLowerCase()) ? from : '';
}

function refused(r) {
    var key = table().key || process.env.VLLM_API_KEY;
    var given = [(/^bearer +(.*)$/i.exec(r.headersIn.Authorization || '') || [])[1], r.headersIn['x-api-key']];
    return key && given.some(one => one && digest(one) === digest(key)) ? '' : '1';
}

function send(r, status, body) {
    r.headersOut['Content-Type'] = 'application/json';
    r.return(status, JSON.stringify(body));
}

// A shape that the clients of both OpenAI and Anthropic read.
function fail(r, status, type, message) {
    send(r, status, {type: 'error', error: {type: type, message: message, code: status}});
}

function card(routes, name) {
    var service = routes.models[name];
    return {id: name, object: 'model', created: 0, owned_by: service, max_model_len: routes.services[service].max_model_len};
}

function route(r) {
    var routes = table(), names = Object.keys(routes.models), model;
    if (r.method === 'GET' && /^\/v1\/models\/?$/.test(r.uri)) {
        return send(r, 200, {object: 'list', data: names.map(name => card(routes, name))});
    }
    var asksForCard = r.method === 'GET' && r.uri.startsWith('/v1/models/');
    try {
        model = asksForCard ? r.uri.slice('/v1/models/'.length) : JSON.parse(r.requestText).model;
    } catch (error) {
        model = undefined;
    }
    if (typeof model !== 'string') {
        return fail(r, 400, 'invalid_request_error', 'Send JSON with a `model`: one of ' + names.join(', ') + '.');
    }
    if (!names.includes(model)) {
        return fail(r, 404, 'not_found_error', 'There is no such model here. Use one of ' + names.join(', ') + '.');
    }
    if (asksForCard) {
        return send(r, 200, card(routes, model));
    }
    var service = routes.services[routes.models[model]], key = service.key || process.env.VLLM_API_KEY;
    r.variables.service = service.address;
    r.variables.service_key = key ? 'Bearer ' + key : '';
    r.internalRedirect('@service');
}

export default {origin, refused, route};
